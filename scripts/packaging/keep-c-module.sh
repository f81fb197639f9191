#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage: keep-c-module.sh ARCHIVE
# DKMS moves the kernel's own rds_rdma to ARCHIVE. This puts it back, where load-module.sh can fall back on it.
set -euo pipefail
shopt -s nullglob globstar
for note in "$1"/**/rds_rdma.ko*.origin; do
	origin=$(<"$note")
	if [[ $origin == */kernel/net/rds/* ]]; then
		mv "${note%.origin}" "$origin"
		rm "$note"
	fi
done
# `dkms status` takes even an empty folder for a module that it holds.
[ ! -d "$1" ] || find "$1" -type d -empty -delete

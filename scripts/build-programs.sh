#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root: build-programs.sh OUTPUT
# Builds every user program that the guests have on their PATH.
set -euo pipefail
output=$1
mkdir -p "$output"

if [ -d tools/rdsctl ]; then
	cargo build --quiet --locked --release --package rdsctl --package sdp-run --package sdp-preload
	for name in rdsctl sdp-run libsdp_preload.so; do
		built=$CARGO_TARGET_DIR/release/$name
		# A running guest keeps the file that it has open, so replace it and never write into it.
		[ "$built" -ef "$output/$name" ] || ln -f "$built" "$output/$name"
	done
fi
for directory in selftests samples/user; do
	if [ -f $directory/Makefile ]; then
		make -s -j"$(nproc)" -C $directory OUTPUT="$output"
	fi
done

#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root: build.sh OUTPUT [MAKE VARIABLE...]
# Builds the kernel's own rxe and siw, each with its patches and a copy of the model.
set -euo pipefail
here=$PWD/scripts/adapters
output=$1

for driver in rxe siw; do
	tree=$output/$driver
	patches=("$here/$driver"-*.patch)
	if ! cat "${patches[@]}" | cmp -s - "$tree/applied"; then
		rm -rf "$tree"
		cp -r "/lab/source/drivers/infiniband/sw/$driver" "$tree"
		# Inside a repository, git would take the paths to start at its top.
		GIT_CEILING_DIRECTORIES=$output git -C "$tree" apply -p2 "${patches[@]}"
		cat "${patches[@]}" >"$tree/applied"
	fi
	cp -p "$here"/*.[ch] "$tree"
	make -s -C /lab/kernel -j"$(nproc)" M="$tree" "${@:2}" CONFIG_RDMA_RXE=m CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO= modules
	cp -p "$tree"/*.ko "$output"
done

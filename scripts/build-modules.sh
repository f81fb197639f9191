#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage: build-modules.sh KDIR OUTPUT [MAKE ARGUMENT...]
# Builds the modules for the kernel in KDIR, or says in one line what that kernel lacks.
set -euo pipefail
project=$(realpath "$(dirname "$0")/..")
kdir=$(realpath -sm "${1/#\~\//$HOME/}") output=$(realpath -m "$2")
shift 2
# shellcheck source=scripts/kernel-tree.sh
. "$project/scripts/kernel-tree.sh"
modules=$("$project/scripts/check-kernel.sh" "$kdir")
source=$(whole_source)

variables=(RUSTC="${RUSTC:-rustc}" BINDGEN="${BINDGEN:-bindgen}")
if [ -n "$(setting CC_IS_CLANG)" ]; then
	if [ -n "${LLVM:-}" ]; then
		variables+=("LLVM=$LLVM")
	elif [ -n "$(setting LD_IS_LLD)" ]; then
		variables+=(LLVM=1)
	else
		variables+=(CC=clang)
	fi
fi

# Makes in $output/kernel what the headers lack. Time stamps would not tell that they are another kernel's.
complete_headers() {
	local made=$output/kernel identity
	identity="$(fingerprint) $(stat -Lc '%n %s %Y' "$source")"
	if ! grep -qsxF "$identity" "$made/identity"; then
		rm -rf "$made"
		mkdir -p "$made/linux"
		if [ -d "$source" ]; then
			ln -s "$source"/* "$made/linux"
		else
			tar -xf "$source" -C "$made/linux" --no-same-owner --strip-components=1 \
				--wildcards --no-wildcards-match-slash \
				'*/'{Makefile,arch,include,rust,scripts,net/rds,drivers/base,drivers/android}
		fi
		has_metadata || "$project/scripts/make-metadata.sh" "$kdir" "$made/linux" "$made/build" "${variables[@]}"
		echo "$identity" >"$made/identity"
	fi
	has_metadata || kdir=$made/build
	variables+=(RDS_HEADERS="$made/linux/net/rds")
}

mkdir -p "$output"
if [[ $modules != *rds_rdma* ]]; then
	variables+=(CONFIG_RDS_RDMA_RUST=)
	rm -f "$output/rds_rdma.ko"
fi
if ! has_metadata || [[ $modules == *rds_rdma* && $source != "$(srctree)" ]]; then
	complete_headers
fi
exec make -C "$kdir" -j"$(nproc)" M="$project" MO="$output" "${variables[@]}" "$@" modules

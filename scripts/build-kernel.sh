#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root: build-kernel.sh FRAGMENT...
# Builds /lab/source into /lab/kernel, configured by tinyconfig and the fragments.
set -euo pipefail
kbuild=(make -C /lab/source O=/lab/kernel LLVM=1)

"${kbuild[@]}" tinyconfig
/lab/source/scripts/kconfig/merge_config.sh -m -O /lab/kernel /lab/kernel/.config "$@"
"${kbuild[@]}" olddefconfig
if ! grep -q '^CONFIG_RUST=y' /lab/kernel/.config; then
	"${kbuild[@]}" rustavailable
	echo "this source cannot be configured with CONFIG_RUST"
	exit 1
fi
"${kbuild[@]}" -j"$(nproc)" bzImage modules

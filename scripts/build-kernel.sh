#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root: build-kernel.sh [MAKE VARIABLE...] -- FRAGMENT...
# Builds /lab/source into /lab/kernel, configured by tinyconfig and the fragments.
set -euo pipefail
kbuild=(make -C /lab/source O=/lab/kernel)
while [ "$1" != -- ]; do
	kbuild+=("$1")
	shift
done
shift

"${kbuild[@]}" tinyconfig
/lab/source/scripts/kconfig/merge_config.sh -m -O /lab/kernel /lab/kernel/.config "$@"
"${kbuild[@]}" olddefconfig
if ! grep -q '^CONFIG_RUST=y' /lab/kernel/.config; then
	"${kbuild[@]}" rustavailable
	echo "this source cannot be configured with CONFIG_RUST"
	exit 1
fi
image=bzImage
! grep -q '^CONFIG_ARM64=y' /lab/kernel/.config || image=Image
"${kbuild[@]}" -j"$(nproc)" $image modules

#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root: build-kernel.sh BASE GOALS [MAKE VARIABLE...] -- FRAGMENT...
# Makes the GOALS of /lab/source in /lab/kernel, configured by the target BASE and the fragments.
set -euo pipefail
base=$1 goals=$2 kbuild=(make -C /lab/source O=/lab/kernel)
shift 2
while [ "$1" != -- ]; do
	kbuild+=("$1")
	shift
done
shift

"${kbuild[@]}" "$base"
/lab/source/scripts/kconfig/merge_config.sh -m -O /lab/kernel /lab/kernel/.config "$@"
"${kbuild[@]}" olddefconfig
if ! grep -q '^CONFIG_RUST=y' /lab/kernel/.config; then
	"${kbuild[@]}" rustavailable
	echo "this source cannot be configured with CONFIG_RUST"
	exit 1
fi
# shellcheck disable=SC2086
"${kbuild[@]}" -j"$(nproc)" $goals

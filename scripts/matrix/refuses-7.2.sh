#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root, with Linux 7.2 at /lab/source: refuses-7.2.sh
# The build and the graft must refuse it by name, for reasons that are still true of it.
set -eEuo pipefail
trap 'echo "refuses-7.2: line $LINENO failed: $BASH_COMMAND" >&2' ERR
make -s -C /lab/source O=/tmp/kernel LLVM=1 allnoconfig
for arguments in KDIR=/tmp/kernel "graft TREE=/lab/source"; do
	# shellcheck disable=SC2086
	said=$(! make -s $arguments 2>&1)
	echo "$said"
	[[ $said == *"Linux 7.2 is not supported, only Linux 7.3: "* ]]
done
if grep -rE 'fn this_module|m_unpin_work' /lab/source/rust/kernel /lab/source/net/rds; then
	echo "refuses-7.2: the reasons no longer hold" >&2
	exit 1
fi

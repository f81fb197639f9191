#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage: note-kernel.sh KDIR DIRECTORY
# Notes, beside the modules that DKMS has built, which kernel they are for. build-for-kernels.sh reads it.
set -euo pipefail
kdir=$1
# shellcheck source=scripts/kernel-tree.sh
. "$(dirname "$0")/../kernel-tree.sh"
mkdir -p "$2"
fingerprint >"$2/fingerprint"

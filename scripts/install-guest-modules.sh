#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root: install-guest-modules.sh DIR rust|c OUR_MODULES
# Makes DIR/lib/modules/RELEASE, in which modprobe finds the chosen rds_rdma and every other module.
set -euo pipefail
shopt -s nullglob
base=$1 choice=$2 ours=$3
release=$(</lab/kernel/include/config/kernel.release)
tree=$base/lib/modules/$release

mkdir -p "$tree/kernel" "$tree/updates"
sed 's|^|/lab/kernel/|; s|\.o$|.ko|' /lab/kernel/modules.order | xargs ln -s -t "$tree/kernel"
# The loader and `rdsctl switch` look for the kernel's own transport where a distribution has it.
if grep -qx net/rds/rds_rdma.o /lab/kernel/modules.order; then
	mkdir -p "$tree/kernel/net/rds"
	mv "$tree/kernel/rds_rdma.ko" "$tree/kernel/net/rds"
fi
cp /lab/kernel/modules.{order,builtin,builtin.modinfo} "$tree"
ln -s /lab/kernel "$tree/build"
for module in "$ours"/*.ko; do
	if [ "$choice" = rust ] || [ "${module##*/}" != rds_rdma.ko ]; then
		ln -s "$module" "$tree/updates"
	fi
done
depmod -b "$base" "$release"

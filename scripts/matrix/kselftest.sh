#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage: kselftest.sh kselftest-all, in the toolchain root; then kselftest.sh kselftest, in a guest
# Builds or runs the grafted selftests by the kernel's own targets.
set -euo pipefail
if [ "$1" = kselftest ]; then
	said=$(env -i PATH="$PATH" KSRC="$KSRC" setpriv --reuid=65534 selftests/run.py) || [ $? = 4 ]
	[[ $said == *"1..0 # SKIP the tests need root" ]]
	# They must do without the lab's devices and variables, and write into the build directory.
	rdma link delete "$RDMA_DEV_A"
	rdma link delete "$RDMA_DEV_B"
	ip link delete "$NETDEV_A"
	mkdir /tmp/{upper,work}
	mount -t overlay -o xino=off,lowerdir=/lab/kernel,upperdir=/tmp/upper,workdir=/tmp/work overlay /lab/kernel
	ready=(--assume-old=headers)
fi
# From anywhere else the kernel's Makefile would run itself again, without that option.
exec env -i PATH=/usr/sbin:/usr/bin make -s --no-print-directory -C /lab/kernel -f /lab/source/Makefile O=/lab/kernel \
	LLVM=1 TARGETS=net/rds_rdma "${ready[@]}" "$1"

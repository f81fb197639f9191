#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# The first process of the arm64 guest.
set -eu
trap 'busybox poweroff -f' EXIT
# shellcheck source=/dev/null
. /lab/run/environment
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /tmp
ip link set lo up
python3 -c "import mmap, os; print('#', os.uname().machine, 'with pages of', mmap.PAGESIZE); assert mmap.PAGESIZE == 65536"
cd /lab/project
modprobe rdma_rxe
scripts/guest/network.sh
bash /lab/run/command

#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in one guest whose kernel tree has its signing key: signed.sh MODULES
# A kernel that enforces signatures refuses the modules as they are built, and takes them as they are installed.
set -eEuo pipefail
trap 'echo "signed: line $LINENO failed: $BASH_COMMAND" >&2' ERR
rmmod rds_rdma rdma_ulp
echo 1 >/sys/module/module/parameters/sig_enforce
said=$(! insmod "$1/rdma_ulp.ko" 2>&1)
[[ $said == *"Key was rejected"* ]]
make -s --assume-old=host-modules install-modules O="$1" DESTDIR=/tmp/stage
for module in rdma_ulp rds_rdma sdp; do
	insmod "/tmp/stage/lib/modules/$(uname -r)/updates/$module.ko"
done
rdsctl ping --count 1 --timeout 60 "$ADDR_B"

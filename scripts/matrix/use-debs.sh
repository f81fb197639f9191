#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# The first process of the guest of boot-debian.sh. It runs each step that is named on its console.
# shellcheck disable=SC2153,SC2317 # The lab sets the addresses, and names the functions.
set -eEuo pipefail
trap 'echo "use-debs: line $LINENO failed: $BASH_COMMAND" >&2' ERR
trap 'echo o >/proc/sysrq-trigger; sleep 60' EXIT
# shellcheck source=/dev/null
. /lab/run/environment
PATH=/usr/sbin:/usr/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t debugfs debugfs /sys/kernel/debug
mount -t tmpfs tmpfs /tmp
ln -s /proc/self/fd /dev/fd
ip link set lo up
modprobe rdma_rxe
/lab/project/scripts/guest/network.sh

traffic() {
	rdsctl bench serve --once "$ADDR_B" &
	rdsctl bench run --local "$ADDR_A" --size 64,8K --count 200 --check all "$ADDR_B"
	wait $!
}

# Usage: loaded rust|c
loaded() {
	[ "$(rdsctl status | sed -n 's/^rds_rdma: //p')" = "$1" ]
}

both_protocols() {
	modprobe rds_rdma rds_ib_retry_count=5
	loaded rust
	grep -qx 5 /sys/module/rds_rdma/parameters/rds_ib_retry_count
	[[ $(rdsctl status) == *"build: $(modinfo -F version rds_rdma)"* ]]
	traffic
	[[ $(! rdsctl status --sdp 2>&1) == *"modprobe sdp"* ]]
	modprobe sdp
	rdsctl bench socket serve "$ADDR_B" &
	rdsctl bench socket run --size 8K --count 200 --check all "$ADDR_B"
	wait $!
	[ "$(rdsctl stats sdp_rx_bytes | awk 'NR == 2 { print $2 }')" -gt $((200 << 13)) ]
	sdp-run rdsctl bench socket serve --family unmoved --port 4791 "$ADDR_B" &
	until ss -Hltn 'sport = 4791' | grep -q .; do kill -0 $!; done
	sdp-run rdsctl bench socket run --family unmoved --port 4791 --connect --count 5 "$ADDR_B"
	wait $!
	modprobe -r sdp
}

builds_do_not_mix() {
	local before said
	before=$(</sys/module/rdma_ulp/version)
	[ "$(modinfo -F version sdp)" != "$before" ]
	said=$(! modprobe sdp 2>&1)
	[[ $said == *"rdma_ulp of $before is in use"* ]]
	said=$(! modprobe --ignore-install sdp 2>&1)
	[[ $said == *"Unknown symbol"* ]]
	traffic
	rmmod rds_rdma
}

signatures_enforced() {
	modprobe rds_rdma rds_ib_retry_count=5
	loaded c
	grep -qx 5 /sys/module/rds_rdma/parameters/rds_ib_retry_count
	traffic
}

c_module_is_back() {
	PATH=$PATH:/lab/project/build/bin
	modprobe -r rds_rdma
	rmmod rdma_ulp
	modprobe rds_rdma
	loaded c
	traffic
}

while echo "use-debs: ready" && read -r step; do
	# The host has changed the root under us.
	echo 3 >/proc/sys/vm/drop_caches
	hash -r
	"$step"
done

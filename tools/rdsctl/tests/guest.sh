#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage: make run [MODULE=c] CMD=tools/rdsctl/tests/guest.sh
# Uses each command of rdsctl as an operator would, mistakes included.
# shellcheck disable=SC2153 # The lab sets the addresses.
set -eEuo pipefail
trap 'echo "rdsctl test: line $LINENO failed: $BASH_COMMAND" >&2' ERR
if [ -z "${LOADED_MODULE:-}" ] || [ -z "${ADDR_B:-}" ]; then
	echo "rdsctl test: this unloads modules, so it runs only in one guest of the lab" >&2
	exit 1
fi

# Usage: expect STATUS PATTERN COMMAND...
expect() {
	local output status=0
	output=$("${@:3}" 2>&1) || status=$?
	if [ $status != "$1" ] || ! [[ $output =~ $2 ]]; then
		printf '%s\n' "${*:3}: expected status $1 and /$2/, got $status and:" "$output" >&2
		exit 1
	fi
}

unprivileged() {
	setpriv --reuid 65534 --regid 65534 --clear-groups "$@"
}

ping=(rdsctl ping --count 1 --timeout 60)
bench=(rdsctl bench run --local "$ADDR_A" --count 40 --check all "$ADDR_B")

# This comes first, as unloading the C module with connections can crash the kernel.
rmmod rds_rdma
expect 1 "^rds_rdma: not loaded.*modprobe rds_rdma" rdsctl status
[ ! -e /sys/module/rds_rdma ]
rmmod rds
expect 1 "RDS is not loaded" rdsctl conns
modprobe rds_rdma

expect 0 "^rds_rdma: $LOADED_MODULE.*$RDMA_DEV_A +1 .* active +$NETDEV_A.*$ADDR_B +$NETDEV_B" rdsctl status
expect 0 "\"module\":\"$LOADED_MODULE\".*\"problem\":null" unprivileged rdsctl --json status
expect 1 "initial network namespace" unshare --net rdsctl status

expect 0 "^1: $ADDR_B answered" "${ping[@]}" --local "$ADDR_A" "$ADDR_B"
expect 0 '"round_trip_us":[0-9]' "${ping[@]}" --json --tos 3 --local "$ADDR_A" "$ADDR_B"
expect 0 answered "${ping[@]}" --local "$ADDR6_A" "$ADDR6_B"
expect 0 answered "${ping[@]}" --transport any 127.0.0.1
expect 1 "does not serve this address" "${ping[@]}" --local 192.0.2.99 "$ADDR_B"
expect 1 "type of service" "${ping[@]}" --transport tcp --tos 1 --local "$ADDR_A" "$ADDR_B"
expect 2 "needs its interface" "${ping[@]}" "$LINKLOCAL_B"

expect 0 "$ADDR_A +$ADDR_B +3 +rdma +up" rdsctl conns
expect 0 "$ADDR6_A +$ADDR6_B +[-0] +rdma +up" unprivileged rdsctl conns
expect 0 "send_pong +4" rdsctl stats pong
expect 0 $'rds_ib_rx_cq_event_total counter\nrds_ib_rx_cq_event_total [1-9]' rdsctl stats --prometheus
expect 0 '^\{\}$' rdsctl stats --json --watch=0.1 --count 1 send_pong
expect 1 "no counter" rdsctl stats nonesuch

if [ "$LOADED_MODULE" = rust ]; then
	expect 0 "$ADDR_A +$ADDR_B +3 +rdma +up +[0-9]+ +[0-9]+ +$RDMA_DEV_A +0 " rdsctl conns
	expect 0 '^$' rdsctl reset --tos 3 "$ADDR_A" "$ADDR_B"
	expect 0 answered "${ping[@]}" --tos 3 --local "$ADDR_A" "$ADDR_B"
	expect 0 "$ADDR_A +$ADDR_B +0 +rdma +up +[0-9]+ +[0-9]+ +$RDMA_DEV_A +0 " rdsctl conns
	expect 0 "$ADDR_A +$ADDR_B +3 +rdma +up +[0-9]+ +[0-9]+ +$RDMA_DEV_A +[1-9]" rdsctl conns
	expect 0 "$ADDR_A +$ADDR_B +3 +[0-9.]+ +dropped: reset" unprivileged rdsctl conns --history
	expect 1 "no such connection" rdsctl reset --tos 9 "$ADDR_A" "$ADDR_B"
	expect 1 "needs root" unprivileged rdsctl reset --all
	expect 0 '^$' rdsctl reset "$ADDR6_A" "$ADDR6_B"
	expect 0 '^$' rdsctl reset --all
else
	expect 1 "needs the Rust module" rdsctl reset --all
	expect 1 "needs the Rust module" rdsctl events
	expect 1 "needs the Rust module" rdsctl conns --history
fi

expect 1 "is .rdsctl bench serve. running" "${bench[@]}" --timeout 1
echo 65536 >/proc/sys/net/core/wmem_max
expect 1 "raise net.core.wmem_max" unprivileged "${bench[@]}" --size 1M
rdsctl bench serve "$ADDR_B" &
server=$!
for pattern in stream round-trip rdma-read rdma-write; do
	expect 0 "^40 messages checked" "${bench[@]}" --pattern $pattern --size 8,4K,64K
done
expect 0 '"messages":80' "${bench[@]}" --json --pattern two-way --size 9,5000
expect 0 "^6 messages checked.*worst" rdsctl bench run --local "$ADDR_A" --pattern burst --burst 3 --count 2 "$ADDR_B"
expect 0 "^40 messages checked" "${bench[@]}" --connections 3 --sockets 7
kill $server
wait $server || true
echo "rdsctl test: passed"

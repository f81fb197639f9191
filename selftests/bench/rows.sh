#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# The guest's side of `make bench`. Each line of $BENCH_ROWS is a name and flags of `rdsctl bench run`;
# for each, prints the name and the measurement as JSON.
set -euo pipefail

loaded=$(rdsctl status | sed -n 's/^rds_rdma: //p')
if [ "$loaded" != "$LOADED_MODULE" ]; then
	echo "the $loaded module is loaded instead of the $LOADED_MODULE one" >&2
	exit 1
fi
if [ "${BENCH_EXTENSIONS:-1}" = 0 ]; then
	echo 0 >/proc/sys/net/rds/ib/extensions
fi

client=$ADDR_A server=$ADDR_B transport=rdma server_place=()
case ${BENCH_TRANSPORT:-rdma} in
loopback)
	client=127.0.0.1 server=127.0.0.1 transport=any
	;;
tcp)
	# Within one namespace the core would put its loopback in the place of TCP.
	client=203.0.113.1 server=203.0.113.2 transport=tcp server_place=(ip netns exec server)
	modprobe rds_tcp
	ip netns add server
	ip link add tcp_a mtu "$MTU" up type veth peer name tcp_b mtu "$MTU" netns server
	ip address add $client/24 dev tcp_a
	ip -n server address add $server/24 dev tcp_b
	ip -n server link set tcp_b up
	;;
esac

if [ "${ROLE:-b}" = b ]; then
	"${server_place[@]}" rdsctl bench serve --transport $transport "$server" &
fi
[ "${ROLE:-a}" = a ] || exit 0

# Usage: on_bare_verbs --pattern PATTERN --size SIZE --count COUNT
on_bare_verbs() {
	modprobe rdma_floor address="$client" peer="$server" size="$(numfmt --from=iec "${4^^}")" count="$6" \
		round_trip="$([ "$2" = round-trip ] && echo 1 || echo 0)" && rmmod rdma_floor &&
		dmesg | awk '/rdma_floor: .* messages in/ { each = $(NF - 1) / $(NF - 4) }
			END { printf "{\"ns_per_message\": %.0f}\n", each }'
}

status=0
while read -r name flags; do
	read -ra words <<<"$flags"
	if [ "$name" = memory ]; then
		result=$(selftests/bench/memory.py "$client" "$server") || status=1
	elif [ "$name" = scale ]; then
		result=$(selftests/bench/scale.py "$client") || status=1
	elif [ "${BENCH_TRANSPORT:-}" = verbs ]; then
		result=$(on_bare_verbs "${words[@]}") || status=1
	else
		result=$(selftests/bench/observe.sh "$name" rdsctl --json bench run --transport $transport \
			--local "$client" "${words[@]}" "$server") || status=1
	fi </dev/null
	[ -z "$result" ] || echo "$name $result"
done <<<"$BENCH_ROWS"
exit $status

#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# As rows.sh, for `rdsctl bench socket run`. A row's flags begin with --family, and those before --count go to both ends.
set -euo pipefail
THRESHOLD=/proc/sys/net/sdp/move_after_bytes
ZERO_COPY=/proc/sys/net/sdp/zero_copy_threshold

# With one processor, polling only keeps the peer from running.
mkdir -p /etc/rdma/rsocket
echo 0 >/etc/rdma/rsocket/polling_time
for limit in /proc/sys/net/core/[rw]mem_max; do
	echo $((16 << 20)) >"$limit"
done

status=0
while read -r name flags; do
	read -ra words <<<"$flags"
	read -ra link <<<"${flags%%--count*}"
	preload=() client=() server=()
	case ${link[1]} in
	sdp)
		modprobe sdp
		: "${usual_zero_copy:=$(<$ZERO_COPY)}"
		case $name in
		socket/copied/*) echo 0 ;;
		socket/lent/*) echo 1 ;;
		*) echo "$usual_zero_copy" ;;
		esac >$ZERO_COPY
		;;
	rsockets)
		preload=(env LD_PRELOAD=/usr/lib/x86_64-linux-gnu/rsocket/librspreload.so)
		;;
	smc)
		[ -d /sys/module/smc ] || { modprobe smc && selftests/bench/smc_eid.py; }
		;&
	tcp | moved | unmoved)
		# Between two local addresses, TCP would take the loopback.
		client=(--interface "$NETDEV_A") server=(--interface "$NETDEV_B")
		;;
	esac
	if [[ ${link[1]} == *moved ]]; then
		modprobe sdp
		preload=(sdp-run)
		: "${usual_threshold:=$(<$THRESHOLD)}"
		if [[ ${link[1]} == unmoved && $flags != *--connect* ]]; then
			echo $((1 << 30))
		elif [[ ${link[1]} == moved && $flags == *--connect* ]]; then
			# Not 0, since an offer that comes before `accept` is put off.
			echo 1024
		else
			echo "$usual_threshold"
		fi >$THRESHOLD
	fi
	# A port that was used before may not be free yet.
	port=$((${port:-4800} + 1))
	exec 3< <(exec "${preload[@]}" rdsctl bench socket serve --port $port "${link[@]}" "${server[@]}" "$ADDR_B")
	serving=$!
	if read -r _ <&3 && result=$(selftests/bench/observe.sh "$name" "${preload[@]}" rdsctl --json bench socket run \
		--port $port "${words[@]}" "${client[@]}" --local "$ADDR_A" "$ADDR_B" </dev/null) && wait $serving; then
		echo "$name $result"
	else
		kill $serving 2>/dev/null || true
		status=1
	fi
done <<<"$BENCH_ROWS"
exit $status

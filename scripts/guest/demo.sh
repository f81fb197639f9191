#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# `make demo`, in both guests: b serves, and a sends checked messages over RDS and fetches a file over SDP.
set -euo pipefail

module=$(rdsctl status | sed -n 's/^rds_rdma: //p')
echo "Guest $ROLE: Linux $(uname -r), $LOCAL_ADDR on $RDMA_DEV, rds_rdma written in ${module^}"
[ "$module" = "$LOADED_MODULE" ]

exchange() {
	local title=$1
	shift
	if [ "$ROLE" = b ]; then
		rdsctl bench serve --once "$LOCAL_ADDR"
	else
		result=$(rdsctl bench run --check all "$@" "$PEER_ADDR")
		printf '%-22s%s\n' "$title" "$result"
	fi
}

exchange "Round trips of 64 B:" --pattern round-trip --size 64 --count 1000
exchange "Stream of 64 B:" --size 64 --count 10000
exchange "Stream of 64 KiB:" --size 64K --count 300
if [ "$ROLE" = a ]; then
	rdsctl conns
	echo "Every byte arrived, once and in order."
fi

# Only our modules have SDP.
[ "$LOADED_MODULE $PEER_MODULE" = "rust rust" ] || exit 0
modprobe sdp
if [ "$ROLE" = b ]; then
	mkdir /tmp/site
	head -c 32M /dev/urandom >/tmp/site/file
	(cd /tmp/site && md5sum file) >"$SHARE/demo.md5"
	sdp-run --log /tmp/log python3 -m http.server --bind "$LOCAL_ADDR" --directory /tmp/site 8080 &>/tmp/server &
	until grep -qs listen /tmp/log; do
		kill -0 $!
		sleep 0.2
	done
	touch "$SHARE/demo.ready"
else
	until [ -e "$SHARE/demo.ready" ]; do sleep 0.2; done
	echo
	echo "curl fetches 32 MiB from Python's web server, both unmodified. The stream starts on TCP and moves to SDP:"
	cd /tmp
	sdp-run --verbose curl --silent --show-error --fail --remote-name "http://$PEER_ADDR:8080/file" 2>&1
	md5sum --check "$SHARE/demo.md5"
	rm "$SHARE"/demo.{md5,ready}
	rdsctl stats sdp_moves sdp_rx_bytes
	[ "$(rdsctl stats sdp_rx_bytes | awk 'NR == 2 { print $2 }')" -gt $((4 << 20)) ]
fi

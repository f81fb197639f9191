#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# `make demo`, in both guests: b serves, and a sends messages of which every byte is checked.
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

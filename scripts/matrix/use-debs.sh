#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in one guest that has what install-debs.sh left at $SHARE: use-debs.sh
# shellcheck disable=SC2153 # The lab sets the addresses.
set -eEuo pipefail
trap 'echo "use-debs: line $LINENO failed: $BASH_COMMAND" >&2' ERR
PATH=$SHARE/usr/bin:$PATH

# Usage: reload_finds installed|removed rust|c
reload_finds() {
	rmmod rds_rdma
	mount --bind "$SHARE/$1" /lib/modules
	modprobe rds_rdma
	[ "$(rdsctl status | sed -n 's/^rds_rdma: //p')" = "$2" ]
}

reload_finds installed rust
rdsctl bench serve --once "$ADDR_B" &
rdsctl bench run --local "$ADDR_A" --size 64,8K --count 200 --check all "$ADDR_B"
wait $!
said=$(sdp-run --verbose python3 -c "import socket; socket.create_server(('$ADDR_B', 4000))" 2>&1)
[[ $said == *"listen $ADDR_B:4000 over SDP and TCP" ]]
rmmod sdp
reload_finds removed c

#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage: graft.sh TREE
# Copies the project into a Linux source tree, replacing an earlier graft, and hooks it into the build.
set -euo pipefail
project=$(realpath "$(dirname "$0")/..")
# shellcheck source=scripts/kernel-tree.sh
. "$project/scripts/kernel-tree.sh"
CODE=net/rdma_ulp
TESTS=tools/testing/selftests/net/rds_rdma
# A file, the line of RDS in it, and ours to follow that. Built in, we must also start after rds.
HOOKS=(
	net/Kconfig '^source "net/rds/Kconfig"$' "source \"$CODE/Kconfig\""
	net/Makefile '^obj-.(CONFIG_RDS).*rds/$' "obj-\$(CONFIG_RDMA_ULP) += ${CODE#net/}/"
	tools/testing/selftests/Makefile '^TARGETS += net/rds$' "TARGETS += ${TESTS#*selftests/}"
)

refuse() {
	echo "TREE=$tree: $*" >&2
	exit 1
}

# Usage: copy FROM TO PATH...
# With their times, so that a second graft rebuilds only what has changed.
copy() {
	rm -rf "${tree:?}/$2"
	mkdir -p "$tree/$2"
	tar -C "$project/$1" -c --exclude=__pycache__ --exclude='rust/*_proto/tests' --exclude=Cargo.toml "${@:3}" |
		tar -C "$tree/$2" -x --no-same-owner
}

tree=${1:-}
tree=${tree/#\~\//$HOME/}
[ -f "$tree/net/rds/rds.h" ] || refuse "not a whole kernel source tree: it has no net/rds/rds.h"
reason=$(unsupported "$tree")
[ -z "$reason" ] || refuse "$reason"
for ((at = 0; at < ${#HOOKS[@]}; at += 3)); do
	grep -qs "${HOOKS[at + 1]}" "$tree/${HOOKS[at]}" || refuse "${HOOKS[at]} has no line for RDS to put ours after"
	[ -w "$tree/${HOOKS[at]}" ] || refuse "${HOOKS[at]} cannot be written"
done

copy . $CODE Kbuild Kconfig rust samples/kernel
copy selftests $TESTS Makefile config settings excused.yaml run.py soak.py soak_streams.py compare.py lib rdma rds sdp \
	listen_early.c tcp_echo.c verbs_peer.c
for ((at = 0; at < ${#HOOKS[@]}; at += 3)); do
	file=$tree/${HOOKS[at]}
	grep -qxF "${HOOKS[at + 2]}" "$file" || sed -i "\|${HOOKS[at + 1]}|a ${HOOKS[at + 2]}" "$file"
done
echo "Grafted as $CODE. Turn RDS_RDMA off, and RDMA_ULP, RDS_RDMA_RUST and RDMA_SDP on."

#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage: make run CMD=scripts/packaging/check-install.sh
# Installs over the C module, sends traffic, switches to it and back, uninstalls, and finds the C module back.
# shellcheck disable=SC2153 # The lab sets the addresses.
set -eEuo pipefail
trap 'echo "check-install: line $LINENO failed: $BASH_COMMAND" >&2' ERR
if [ "${LOADED_MODULE:-}" != rust ] || [ -z "${ADDR_B:-}" ]; then
	echo "check-install: this replaces modules, so it runs only in one guest of the lab, with MODULE=rust" >&2
	exit 1
fi
prefix=$(mktemp -d)
updates=/lib/modules/$(uname -r)/updates

# The guest's modules are read-only, and include those that the lab put under updates.
writable=$(mktemp -d)
cp -a "/lib/modules/$(uname -r)/." "$writable/$(uname -r)"
mount --bind "$writable" /lib/modules
rm -f "$updates"/*
depmod

# The lab has built both already, and a guest would take many minutes to do it again.
make_prebuilt() {
	make -s --assume-old=host-modules --assume-old=tools O="build/modules/$KERNEL-production" PREFIX="$prefix" "$@"
}

# Usage: reload_finds rust|c RDSCTL
reload_finds() {
	rmmod rds_rdma
	modprobe rds_rdma
	[ "$("$2" status | sed -n 's/^rds_rdma: //p')" = "$1" ]
}

reload_finds c rdsctl
rmmod rdma_ulp

export CARGO_TARGET_DIR=build/cargo
make_prebuilt install
for file in man/man1/rdsctl{,-bench-run}.1 bash-completion/completions/rdsctl zsh/site-functions/_rdsctl \
	fish/vendor_completions.d/rdsctl.fish; do
	grep -q rdsctl "$prefix/share/$file"
done
reload_finds rust "$prefix/bin/rdsctl"
"$prefix/bin/rdsctl" bench serve --once "$ADDR_B" &
"$prefix/bin/rdsctl" bench run --local "$ADDR_A" --size 64,8K --count 200 --check all "$ADDR_B"
wait $!
grep -q sdp-run "$prefix/share/man/man1/sdp-run.1"
modprobe sdp
said=$("$prefix/bin/sdp-run" --verbose python3 -c "import socket; socket.create_server(('$ADDR_B', 4000))" 2>&1)
[[ $said == *"listen $ADDR_B:4000 may move to SDP" ]]
rmmod sdp

# The choice of the C module comes before the loader, and holds though our layer cannot be loaded.
"$prefix/bin/rdsctl" switch c
rmmod rdma_ulp
mount --bind /dev/null "$updates/rdma_ulp.ko"
reload_finds c rdsctl
umount "$updates/rdma_ulp.ko"
"$prefix/bin/rdsctl" switch rust
reload_finds rust rdsctl

make_prebuilt uninstall
[ -z "$(find "$prefix" "$updates" ! -type d)" ]
reload_finds c rdsctl
echo "check-install: passed"

#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in a guest: agent.sh DIR
# Makes the guest ready for RDS and runs DIR/command, or a shell if there is none. On the control
# port we say "ready" and "exit STATUS"; the host says "go", then "off" or, after a time-out, "dump".
set -eu
dir=$1
exec 3<>/dev/virtio-ports/lab.control
# shellcheck source=/dev/null
. "$dir/environment"

start_processors() {
	for switch in /sys/devices/system/cpu/cpu[1-9]/online; do
		[ ! -e "$switch" ] || echo 1 >"$switch"
	done
}

prepare() {
	# The host reads warnings and worse on the console.
	echo 5 >/proc/sys/kernel/printk
	if [[ $(</proc/cmdline) == *kmemleak=on* ]]; then
		# Its scans are slow, and the tests ask for their own.
		echo scan=off >/sys/kernel/debug/kmemleak
		# A mere count of leaks has no signature to judge it by.
		echo 1 >/sys/module/kmemleak/parameters/verbose
	fi
	# rxe holds a deleted interface until a worker has removed its device. The tests give this kernel four times as long too.
	[ "$KERNEL" != debug ] || echo 40 >/proc/sys/net/core/netdev_unregister_timeout_secs
	mount -t tmpfs tmpfs /tmp
	ln -sfn /proc/self/fd/1 /dev/stdout
	ln -sfn /proc/self/fd/2 /dev/stderr
	cd /lab/project
	# siw makes its threads for the processors that are online. The debug kernel loads modules much faster on one.
	[ "$KERNEL" = debug ] || start_processors
	modprobe -a "${LINK/rxe/rdma_rxe}" rdma_ucm
	scripts/guest/network.sh
	if [ "$PORTS" = 2 ] && [ "$ROLE" = a ]; then
		selftests/ports.py build
		export NETDEV=port1 RDMA_DEV=port1
	fi
	modprobe rds_rdma
	start_processors
}

obey() {
	local order
	read -r order <&3 || true
	if [ "$order" = dump ]; then
		echo l >/proc/sysrq-trigger
		echo w >/proc/sysrq-trigger
		busybox poweroff -f
	fi
}

prepare
# A serial port can be opened only once, so the command gets pipes, which /dev/stdout can reopen.
exec 4> >(exec cat 3>&-)
stdout_copier=$!
exec 5> >(exec cat >&2 3>&- 4>&-)
stderr_copier=$!
[ -f "$dir/command" ] || exec 6<>/dev/hvc0

echo ready >&3
read -r _ <&3
obey &
listener=$!

status=0
if [ -f "$dir/command" ]; then
	setsid -w bash "$dir/command" </dev/null >&4 2>&5 3>&- 4>&- 5>&- || status=$?
else
	stty rows "$LINES" cols "$COLUMNS" <&6
	setsid -w -c bash --norc -i <&6 >&6 2>&6 3>&- 4>&- 5>&- 6>&- || status=$?
fi
echo "exit $status" >&3
wait $listener

# What the command left running may hold the pipes open for ever, and would hold back the last output.
exec 4>&- 5>&-
for process in /proc/[0-9]*; do
	case ${process#/proc/} in
	1 | "$$" | "$stdout_copier" | "$stderr_copier") ;;
	*) kill -KILL "${process#/proc/}" 2>/dev/null || true ;;
	esac
done
wait $stdout_copier $stderr_copier
exec busybox poweroff -f

#!/bin/sh
# SPDX-License-Identifier: GPL-2.0
# Usage, by modprobe: load-module.sh NAME [PARAMETER...]
# Loads one of our modules. Whether the kernel enforces signatures is known only now, so this is where
# the kernel's own rds_rdma takes the place of one that is rejected.
export LC_ALL=C PATH=/usr/sbin:/usr/bin:/sbin:/bin
name=$1
shift

# The kernel would refuse the pair too, but with a line in its log for each symbol.
if [ "$name" != rdma_ulp ] && [ -e /sys/module/rdma_ulp/initstate ] && modinfo -F depends "$name" | grep -qw rdma_ulp; then
	loaded=$(cat /sys/module/rdma_ulp/version 2>/dev/null) wanted=$(modinfo -F version "$name")
	if [ "$loaded" != "$wanted" ] && ! rmmod rdma_ulp 2>/dev/null; then
		echo "$name is of build $wanted, but rdma_ulp of ${loaded:-another build} is in use:" \
			"unload rds_rdma and sdp first, or reboot" >&2
		exit 1
	fi
fi

said=$(modprobe --ignore-install "$name" "$@" 2>&1) && exit 0
case $said in
*"Key was rejected"* | *"Required key not available"* | *"Operation not permitted"*)
	[ "$(id -u)" = 0 ] && rejected=yes
	;;
esac
if [ -z "${rejected:-}" ]; then
	echo "$said" >&2
	# After `rdsctl switch c`, a layer that fails must not keep modprobe from the C module.
	[ "$name" = rdma_ulp ] && [ -e /etc/modprobe.d/zz-rds-c.conf ]
	exit
fi

echo "the kernel rejects the signature of $name: enrol the key, as with 'mokutil --import /var/lib/dkms/mok.pub', and reboot" >&2
case $name in
# modprobe would stop at a dependency that fails, and never come to rds_rdma.
rdma_ulp) exit 0 ;;
rds_rdma)
	for own in "/lib/modules/$(uname -r)"/kernel/net/rds/rds_rdma.ko*; do
		[ -f "$own" ] || break
		echo "loading the kernel's own rds_rdma in its place" >&2
		modinfo -F depends "$own" | tr , '\n' | xargs modprobe --all && exec insmod "$own" "$@"
	done
	;;
esac
exit 1

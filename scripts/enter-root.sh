#!/bin/sh
# SPDX-License-Identifier: GPL-2.0
# Usage, in a new mount and PID namespace: enter-root.sh ROOT NAME=DIR... -- VARIABLE=VALUE... COMMAND...
set -eu
PATH=$PATH:/usr/sbin:/sbin
root=$1
shift

mount --rbind /dev "$root/dev"
mount --rbind /sys "$root/sys"
mount -t proc proc "$root/proc" 2>/dev/null || mount --rbind /proc "$root/proc"
for private in tmp run lab; do
	mount -t tmpfs tmpfs "$root/$private"
done
# apt and cargo reach their mirrors the way the host does.
for file in /etc/resolv.conf /etc/hosts /etc/ssl/certs/ca-certificates.crt; do
	if [ -f "$file" ] && [ -f "$root$file" ]; then
		mount --bind "$file" "$root$file"
	fi
done
while [ "$1" != -- ]; do
	mkdir "$root/lab/${1%%=*}"
	mount --rbind "${1#*=}" "$root/lab/${1%%=*}"
	shift
done
shift
exec chroot "$root" /usr/bin/env -i -C /lab/project "$@"

#!/bin/busybox sh
# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=dash
# Does what a kernel with 9p built in would do by itself: mounts its root, and starts init=.
set -e
for module in /modules/*; do
	busybox insmod "$module"
done
busybox mount -t proc proc /proc
read -r arguments </proc/cmdline
busybox umount /proc
for argument in $arguments; do
	case $argument in
	rootflags=*) flags=${argument#*=} ;;
	init=*) init=${argument#*=} ;;
	--) break ;;
	esac
done
busybox mount -t 9p -o "ro,$flags" /dev/root /root
exec busybox switch_root /root "$init" "$@"

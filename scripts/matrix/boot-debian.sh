#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root, with a Debian root at /lab/guest: boot-debian.sh [KERNEL ARGUMENT...]
# Boots the kernel that is installed there, with its console on standard input and output.
set -euo pipefail
release=$(</lab/run/release)
scripts/make-initramfs.sh /lab/guest "$release" >/tmp/initramfs
mount --rbind /lab /lab/guest/lab
arguments=(console=ttyS0 loglevel=5 panic=-1 no_timer_check "rootflags=trans=virtio,cache=loose,msize=512000"
	init=/lab/project/scripts/matrix/use-debs.sh "$@")
exec timeout 2400 qemu-system-x86_64 -cpu max -m 2G -nodefaults -display none -serial stdio -no-reboot \
	-fsdev local,id=root,path=/lab/guest,security_model=none,readonly=on,multidevs=remap \
	-device virtio-9p-pci,fsdev=root,mount_tag=/dev/root \
	-kernel "/lab/guest/boot/vmlinuz-$release" -initrd /tmp/initramfs -append "${arguments[*]}"

#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root, with an arm64 file system at /lab/guest: boot-arm64.sh
# Boots /lab/kernel on it, to run /lab/run/command. virtme-ng cannot boot packages that were only unpacked.
set -euo pipefail
scripts/install-guest-modules.sh /lab/run/rust rust /lab/run/modules
mount --rbind /lab /lab/guest/lab
mount --bind /lab/run/rust/lib/modules /lab/guest/usr/lib/modules
arguments=(console=ttyAMA0 loglevel=5 panic=-1 root=/dev/root rootfstype=9p "rootflags=trans=virtio,cache=loose,msize=512000"
	init=/lab/project/scripts/matrix/init-arm64.sh)
# Of the processors that have 64 KiB pages, this is among the cheapest to emulate.
exec timeout 2400 qemu-system-aarch64 -machine virt -cpu cortex-a57 -m 2G -nodefaults -display none -serial stdio -no-reboot \
	-fsdev local,id=root,path=/lab/guest,security_model=none,readonly=on,multidevs=remap \
	-device virtio-9p-device,fsdev=root,mount_tag=/dev/root \
	-kernel /lab/kernel/arch/arm64/boot/Image -append "${arguments[*]}"

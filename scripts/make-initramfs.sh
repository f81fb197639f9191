#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root: make-initramfs.sh DIR RELEASE
# Prints an initramfs for a kernel that has 9p as modules, in DIR/lib/modules/RELEASE.
# virtme-ng's own mounts the root with no cache, under which a guest takes minutes to start Python.
set -euo pipefail
stage=$(mktemp -d)
install -D /usr/bin/busybox "$stage/bin/busybox"
install scripts/guest/initramfs-init.sh "$stage/init"
mkdir "$stage"/{modules,proc,root}
number=10
while read -r module; do
	cp "$module" "$stage/modules/$((number++))-${module##*/}"
done < <(modprobe -d "$1" -S "$2" --show-depends -a 9p 9pnet_virtio overlay virtio_net | awk '!seen[$2]++ { print $2 }')
cd "$stage"
find . | cpio --quiet -o -H newc -R 0:0

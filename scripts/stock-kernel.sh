#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root: stock-kernel.sh RELEASE PACKAGE=VERSION...
# Lays Debian's binary kernel out in /lab/kernel as a built tree is, so that the rest of the lab treats both alike.
set -euo pipefail
shopt -s nullglob globstar
release=$1
kernel=/lab/kernel
shipped=/tmp/root/usr/lib/modules/$release
headers=/tmp/root/usr/src/linux-headers-$release

scripts/archive.sh fetch "${@:2}"
echo "unpacking"
for package in /tmp/*.deb; do
	dpkg-deb --extract "$package" /tmp/root
done
sed -i 's|/usr/src/|/tmp/root&|' "$headers/Makefile"
KERNEL_SRC=/lab/source scripts/check-kernel.sh "$headers" >/dev/null
scripts/make-metadata.sh "$headers" /lab/source $kernel

echo "building siw, which Debian leaves out"
siw=drivers/infiniband/sw/siw
make -C $kernel -j"$(nproc)" M=/lab/source/$siw MO=/tmp/siw CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO= modules

echo "unpacking the modules"
install -D "$shipped/vmlinuz" $kernel/arch/x86/boot/bzImage
cp "$shipped"/modules.builtin{,.modinfo} $kernel
install -D -m 644 -t $kernel/$siw /tmp/siw/siw.ko
cd "$shipped/kernel"
# Drivers for hardware that no guest has would only slow depmod, which runs before each boot.
wanted=({arch,crypto,fs,kernel,lib,mm,net}/**/*.ko.xz drivers/net/{,bonding/,team/,vxlan/}*.ko.xz
	drivers/{infiniband/{core,sw},nvdimm,dax,virtio,block}/**/*.ko.xz)
cp --parents "${wanted[@]}" $kernel
cd $kernel
printf '%s\n' "${wanted[@]}" | xargs -P "$(nproc)" -n 100 unxz
printf '%s\n' "${wanted[@]/%.ko.xz/.o}" $siw/siw.o >modules.order

cd /lab/project
scripts/install-guest-modules.sh /tmp/index c /nowhere
scripts/make-initramfs.sh /tmp/index "$release" >$kernel/initramfs

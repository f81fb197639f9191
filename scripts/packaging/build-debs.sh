#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, from the checkout, once the tools are built: build-debs.sh OUTPUT
# Makes rds-rust-dkms, which holds the modules' source, and rds-rust-tools.
set -euo pipefail
umask 022
output=$1
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
if ! command -v dpkg-deb >/dev/null; then
	echo "dpkg-deb is missing: install the package dpkg" >&2
	exit 1
fi
# shellcheck source=scripts/kernel-tree.sh
. scripts/kernel-tree.sh
architecture=$(dpkg --print-architecture)
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

# Usage: pack NAME ARCHITECTURE DEPENDS DESCRIPTION
pack() {
	install -D -m 644 COPYING "$stage/$1/usr/share/doc/$1/copyright"
	install -D -m 644 /dev/stdin "$stage/$1/DEBIAN/control" <<-END
		Package: $1
		Version: $version
		Architecture: $2
		Maintainer: ${DEBFULLNAME:-$(id -un)} <${DEBEMAIL:-$(id -un)@localhost}>
		Depends: $3
		Section: net
		Priority: optional
		Description: $4
	END
	dpkg-deb --root-owner-group --build "$stage/$1" "$output"
}

# Usage: hook NAME, with the body of a `case $1` on standard input
hook() {
	# shellcheck disable=SC2016
	printf '#!/bin/sh\nset -e\ncase $1 in\n%s\nesac\n' "$(cat)" | install -D /dev/stdin "$dkms/DEBIAN/$1"
}

# apt takes the backports' metapackage only if it is installed already. Failing that it takes the first of
# these that exists, which is the point release that the source is of.
headers() {
	local point
	echo -n "linux-headers-$architecture (>= $SUPPORTED~)"
	for point in {30..1}; do
		echo -n " | linux-headers-$SUPPORTED.$point+deb13-$architecture"
	done
}

mkdir -p "$output"
rm -f "$output"/rds-rust-*.deb
dkms=$stage/rds-rust-dkms
source=/usr/src/rds-rust-$version
builder=$source/scripts/packaging/build-for-kernels.sh
mkdir -p "$dkms$source"
cp -r --parents Kbuild Kconfig rust samples/kernel scripts/{build-modules,check-kernel,kernel-tree,make-metadata}.sh \
	scripts/packaging/{build-for-kernels,keep-c-module,note-kernel}.sh "$dkms$source"
sed "s/@VERSION@/$version/" scripts/packaging/dkms.conf >"$dkms$source/dkms.conf"
DESTDIR=$dkms PREFIX=/usr scripts/packaging/install.sh packaged-loader
hook postinst <<-END
	configure) [ -d /var/lib/dkms/rds-rust/$version ] || dkms add rds-rust/$version; $builder ;;
	triggered) $builder ;;
END
# dpkg-reconfigure calls this too, and the source that a kernel's modules were built from may have gone.
hook prerm <<-END
	remove | upgrade | deconfigure) [ -n "\$DEBCONF_RECONFIGURE" ] || [ ! -d /var/lib/dkms/rds-rust/$version ] ||
	dkms remove rds-rust/$version --all ;;
END
# A kernel, its headers and its source come in any order. A trigger runs once they are all there.
printf 'interest-noawait %s\n' /usr/lib/modules /lib/modules "$PACKAGED_SOURCE" >"$dkms/DEBIAN/triggers"
install -D /dev/stdin "$dkms/etc/kernel/postinst.d/rds-rust" <<-END
	#!/bin/sh
	# For a kernel's own 'make install'. A packaged kernel is served by a trigger.
	[ -n "\$DPKG_MAINTSCRIPT_PACKAGE" ] || [ ! -x $builder ] || $builder "\$1"
END
echo /etc/kernel/postinst.d/rds-rust >"$dkms/DEBIAN/conffiles"
pack rds-rust-dkms "$architecture" \
	"dkms (>= 3.0.11), make, openssl, rustc (>= 1.85), rust-src, bindgen, rustfmt, linux-source-$SUPPORTED, $(headers)" \
	"RDS and SDP over RDMA in Rust: source of the kernel modules"

DESTDIR=$stage/rds-rust-tools PREFIX=/usr scripts/packaging/install.sh tools
# Debian's zsh looks in site-functions only under /usr/local.
mv "$stage"/rds-rust-tools/usr/share/zsh/{site-functions,vendor-completions}
gzip -9n "$stage"/rds-rust-tools/usr/share/man/man1/*.1
libc=$(grep -rhaoE 'GLIBC_[0-9.]+' "$stage"/rds-rust-tools/usr/{bin,lib} | sort -V | tail -1)
pack rds-rust-tools "$architecture" "libc6 (>= ${libc#GLIBC_}), libgcc-s1, kmod" \
	"rdsctl, to inspect and measure RDS and SDP, and sdp-run, to use SDP"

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

# Usage: hook NAME ACTIONS COMMAND
hook() {
	# shellcheck disable=SC2016
	printf '#!/bin/sh\nset -e\ncase $1 in\n%s) %s ;;\nesac\n' "$2" "$3" |
		install -D /dev/stdin "$stage/rds-rust-dkms/DEBIAN/$1"
}

mkdir -p "$output"
source=$stage/rds-rust-dkms/usr/src/rds-rust-$version
mkdir -p "$source"
cp -r --parents Kbuild Kconfig rust samples/kernel scripts/{build-modules,check-version}.sh "$source"
sed "s/@VERSION@/$version/" scripts/packaging/dkms.conf >"$source/dkms.conf"
hook postinst configure "/usr/lib/dkms/common.postinst rds-rust $version /usr/share/rds-rust-dkms '' \"\$2\""
hook prerm 'remove | upgrade | deconfigure' \
	"[ -z \"\$(dkms status rds-rust/$version)\" ] || dkms remove rds-rust/$version --all"
pack rds-rust-dkms all "dkms (>= 3.0.11), make" "RDS and SDP over RDMA in Rust: source of the kernel modules"

DESTDIR=$stage/rds-rust-tools PREFIX=/usr scripts/packaging/install.sh tools
# Debian's zsh looks in site-functions only under /usr/local.
mv "$stage"/rds-rust-tools/usr/share/zsh/{site-functions,vendor-completions}
gzip -9n "$stage"/rds-rust-tools/usr/share/man/man1/*.1
libc=$(grep -rhaoE 'GLIBC_[0-9.]+' "$stage"/rds-rust-tools/usr/{bin,lib} | sort -V | tail -1)
pack rds-rust-tools "$(dpkg --print-architecture)" "libc6 (>= ${libc#GLIBC_}), libgcc-s1" \
	"rdsctl, to inspect and measure RDS and SDP, and sdp-run, to use SDP"

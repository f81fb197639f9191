#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root: install-debs.sh
# Installs and removes the packages in a throw-away layer over the root. Leaves in /lab/share what each step left.
set -eEuo pipefail
trap 'echo "install-debs: line $LINENO failed: $BASH_COMMAND" >&2' ERR
release=$(</lab/kernel/include/config/kernel.release)
for directory in etc usr var; do
	mkdir -p /tmp/$directory/{upper,work}
	mount -t overlay -o "lowerdir=/$directory,upperdir=/tmp/$directory/upper,workdir=/tmp/$directory/work" overlay /$directory
done
scripts/install-guest-modules.sh / c /nowhere

keep() {
	mkdir "/lab/share/$1"
	cp -a "/lib/modules/$release" "/lab/share/$1"
}

make -s deb
dpkg --install build/deb/rds-rust-{dkms,tools}_*.deb
keep installed
cp --parents /usr/bin/{rdsctl,sdp-run} /usr/lib/sdp-run/* /lab/share
for page in /usr/share/man/man1/{rdsctl*,sdp-run.1*}; do
	complaints=$(man --warnings --local-file "$page" 2>&1 >/tmp/page)
	[ -z "$complaints" ] || { echo "$page: $complaints" >&2; false; }
	grep -q SYNOPSIS /tmp/page
done
dpkg --remove rds-rust-dkms rds-rust-tools
[ ! -e /usr/bin/rdsctl ]
keep removed

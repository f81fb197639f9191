#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root: build-debs.sh
# Leaves the packages in /lab/run/first, and those of a later version in /lab/run/later.
set -eEuo pipefail
trap 'echo "build-debs: line $LINENO failed: $BASH_COMMAND" >&2' ERR
rm -rf build/deb
make -s deb
cp -r build/deb /lab/run/first

dpkg-deb --extract build/deb/rds-rust-tools_*.deb /tmp/tools
promtool check rules /tmp/tools/usr/share/rds-rust/alerts.yml
for page in /tmp/tools/usr/share/man/man1/{rdsctl*,sdp-run.1*}; do
	complaints=$(man --warnings --local-file "$page" 2>&1 >/tmp/page)
	[ -z "$complaints" ] || { echo "$page: $complaints" >&2; false; }
	grep -q SYNOPSIS /tmp/page
done

mkdir /tmp/later
cp -r COPYING Cargo.toml Kbuild Kconfig monitoring rust samples scripts /tmp/later
cd /tmp/later
sed -i -E 's/^((release-)?version :?= "?[0-9.]+)/\1.1/' Cargo.toml Kbuild
scripts/packaging/build-debs.sh /lab/run/later

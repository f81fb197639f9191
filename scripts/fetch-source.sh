#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root: fetch-source.sh PACKAGE SUITE
# Unpacks a kernel source package from SUITE's backports into /lab/source.
set -euo pipefail
package=$1 suite=$2

cd /tmp
mkdir -p lists/partial
awk -v suite="$suite" '$1 == "deb" && $(NF - 1) == suite { $(NF - 1) = suite "-backports"; print }' \
	/etc/apt/sources.list >sources.list
apt=(-o Dir::Etc::SourceList=/tmp/sources.list -o Dir::State::Lists=/tmp/lists -o Dir::Cache=/tmp
	-o APT::Sandbox::User=root)
apt-get "${apt[@]}" --error-on=any update
if ! apt-cache "${apt[@]}" show "$package" >/dev/null 2>&1; then
	echo "$package is not offered"
	exit 1
fi
apt-get "${apt[@]}" download "$package"
echo "unpacking"
dpkg-deb --fsys-tarfile "$package"_*.deb | tar -xO "./usr/src/$package.tar.xz" |
	tar -xJ --no-same-owner --strip-components=1 -C /lab/source
dpkg-deb --field "$package"_*.deb Version >/lab/source/.package-version

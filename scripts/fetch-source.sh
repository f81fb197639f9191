#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root: fetch-source.sh PACKAGE VERSION
# Unpacks a kernel source package into /lab/source.
set -euo pipefail
package=$1 version=$2

scripts/archive.sh fetch "$package=$version"
echo "unpacking"
dpkg-deb --fsys-tarfile /tmp/"$package"_*.deb | tar -xO "./usr/src/$package.tar.xz" |
	tar -xJ --no-same-owner --strip-components=1 -C /lab/source
echo "$version" >/lab/source/.package-version

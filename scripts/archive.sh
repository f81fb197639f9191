#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root: archive.sh list | archive.sh fetch PACKAGE=VERSION...
# Lists what Debian's backports offer, as PACKAGE VERSION, or downloads packages to /tmp.
set -euo pipefail
cd /tmp
mkdir -p lists/partial
/lab/project/scripts/backports.sh /etc/apt/sources.list >sources.list
apt=(-o Dir::Etc::SourceList=/tmp/sources.list -o Dir::State::Lists=/tmp/lists -o Dir::Cache=/tmp
	-o APT::Sandbox::User=root)
apt-get "${apt[@]}" --error-on=any update >&2
case $1 in
list) /usr/lib/apt/apt-helper cat-file lists/*_Packages* | awk '$1 == "Package:" { name = $2 } $1 == "Version:" { print name, $2 }' ;;
fetch) apt-get "${apt[@]}" download "${@:2}" ;;
esac

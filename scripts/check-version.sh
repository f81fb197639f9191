#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage: check-version.sh SOURCE
# Fails, and prints why, if the kernel source is of a version that is not supported.
set -euo pipefail
SUPPORTED=7.3
[ -f "$1/Makefile" ] || exit 0
version=$(awk '$1 == "VERSION" { major = $3 } $1 == "PATCHLEVEL" { print major "." $3; exit }' "$1/Makefile")
case $version in
"" | "$SUPPORTED") exit 0 ;;
7.2) why=": its RDS core may sleep when a completion frees a message, and its Rust API lacks kernel::module::this_module" ;;
esac
echo "Linux $version is not supported, only Linux $SUPPORTED${why:-}"
exit 1

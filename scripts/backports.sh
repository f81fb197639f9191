#!/bin/sh
# SPDX-License-Identifier: GPL-2.0
# Usage: backports.sh SOURCES_LIST
# Prints the line for the backports of the list's first suite, from the same mirror.
awk '$1 == "deb" { $(NF - 1) = $(NF - 1) "-backports"; print; exit }' "$1"

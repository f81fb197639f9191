#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root, with the stock kernel: other-headers.sh
# Headers as Arch and Fedora pack them, with the Rust metadata and without net/rds.
set -eEuo pipefail
trap 'echo "other-headers: line $LINENO failed: $BASH_COMMAND" >&2' ERR
mkdir /tmp/common /tmp/headers
ln -s /lab/source/{Makefile,arch,include,scripts} /tmp/common
cp -a /lab/kernel/{.config,.kernelvariables,Module.symvers,arch,include,rust,scripts,tools} /tmp/headers
printf 'KBUILD_OUTPUT = /tmp/headers\ninclude /tmp/common/Makefile\n' >/tmp/headers/Makefile
# Kbuild would follow a link to the whole source.
cp --remove-destination /lab/source/Makefile /tmp/common

# Usage: installs "MODULE..." [VARIABLE...]
installs() {
	make -s KDIR=/tmp/headers O=/tmp/out DESTDIR=/tmp/stage "${@:2}" install-modules 2>&1 | tee /tmp/said
	[ "$(cd /tmp/stage/lib/modules/*/updates && echo *)" = "$1" ]
	[ ! -e /tmp/out/kernel/build ]
}

installs "rdma_ulp.ko rds_rdma.ko sdp.ko" KERNEL_SRC=/lab/source
sed -i /CONFIG_RDS/d /tmp/headers/{.config,include/config/auto.conf,include/generated/{autoconf.h,rustc_cfg}}
installs "rdma_ulp.ko sdp.ko"
grep -q "rds_rdma is left out, as this kernel lacks CONFIG_RDS" /tmp/said

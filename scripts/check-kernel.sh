#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage: check-kernel.sh KDIR
# Prints the modules that can be built for a kernel, or fails with one line that says what it lacks. It compiles nothing.
set -euo pipefail
kdir=$1
# shellcheck source=scripts/kernel-tree.sh
. "$(dirname "$0")/kernel-tree.sh"

require() {
	[ -n "$(setting "$1")" ] || refuse "this kernel lacks CONFIG_$1, $2"
}

check_configuration() {
	require RUST "so it cannot load modules written in Rust"
	require MODULES "so it cannot load modules"
	require MODULE_UNLOAD "without which nothing counts the sockets that use a transport"
	require INFINIBAND "the RDMA core"
	require INFINIBAND_ADDR_TRANS "the RDMA connection manager (rdma_cm)"
	if [ -n "$(setting RDMA_RXE)" ] && [ -n "$(setting PREEMPTION)" ]; then
		require TASKS_RCU "without which a QP of rxe cannot be destroyed safely: set CONFIG_FORCE_TASKS_RCU"
	fi
}

# Private structures such as rds_sock change between point releases, and no later step would notice.
check_source() {
	local wanted found packaged=
	if [ -f "$kdir/include/generated/package.h" ]; then
		packaged=$(sed -n 's/.*LINUX_PACKAGE_ID " Debian \(.*\)"/\1/p' "$kdir/include/generated/package.h")
	fi
	wanted=$(version_of "$(srctree)")
	found=$(version_of "$source" 2>/dev/null) || refuse "$source is neither a kernel's source tree nor an archive of one"
	if [ -n "$packaged" ] && [ "$source" = "$PACKAGED_SOURCE" ] && [ "$wanted" = "$found" ]; then
		# Debian's revisions of one point release differ in their patches.
		wanted=$packaged
		found=$(dpkg-query --show --showformat='${Version}' "linux-source-$SUPPORTED" 2>/dev/null) || found=$wanted
	fi
	[ "$wanted" != "$found" ] || return 0
	local remedy="give its own source as KERNEL_SRC="
	[ -z "$packaged" ] || remedy="run 'apt install linux-source-$SUPPORTED=$packaged', or use a kernel of version $found"
	refuse "this kernel is Linux $wanted, but the source $source is $found: $remedy"
}

check_compilers() {
	local compiler=${CROSS_COMPILE:-}gcc program wanted found
	[ -z "$(setting CC_IS_CLANG)" ] || compiler=clang
	# With a suffix or a path, LLVM= names another clang.
	[ "${LLVM:-1}" = 1 ] || compiler=
	for program in $compiler "${RUSTC:=rustc}" "${BINDGEN:-bindgen}"; do
		command -v "$program" >/dev/null || refuse "$program is missing: install the one that built this kernel"
	done
	wanted=$(setting RUSTC_VERSION_TEXT) found=$("$RUSTC" --version)
	[ -z "$wanted" ] || [ "$wanted" = "$found" ] ||
		refuse "this kernel was built by $wanted, and its modules must be too, not by $found: install that one, or name it as RUSTC="
	has_metadata || [ -f "${RUST_LIB_SRC:-$("$RUSTC" --print sysroot)/lib/rustlib/src/rust/library}/core/src/lib.rs" ] ||
		refuse "the source of Rust's core library is missing: install the package rust-src"
}

why_not_rds() {
	if [ -z "$(setting RDS)" ]; then
		echo "this kernel lacks CONFIG_RDS, the RDS core"
	elif [ "$(setting RDS_RDMA)" = y ]; then
		echo "the C transport is built in (CONFIG_RDS_RDMA=y): make it a module, or turn it off"
	elif [ -n "$(setting PREEMPTION)" ] && [ -z "$(setting TASKS_RCU)" ]; then
		echo "it could not be unloaded safely without CONFIG_TASKS_RCU: set CONFIG_FORCE_TASKS_RCU"
	elif [ -z "$source" ]; then
		echo "net/rds/rds.h is missing: $get_source"
	fi
}

[ -d "$kdir" ] || refuse "no such directory"
[ -f "$kdir/.config" ] || refuse "not a configured kernel tree: it has no .config"
reason=$(unsupported "$(srctree)")
[ -z "$reason" ] || refuse "$reason"
check_configuration
[ -f "$kdir/Module.symvers" ] || refuse "no Module.symvers: run 'make modules' in this kernel first"
source=$(whole_source)
get_source="install the package linux-source-$SUPPORTED, or give this kernel's source as KERNEL_SRC="
has_metadata || [ -n "$source" ] || refuse "no Rust metadata (rust/libkernel.rmeta), and no source to make it from: $get_source"
reason=$(why_not_rds)
# With the metadata, only rds_rdma needs the source.
if [ "$source" != "$(srctree)" ] && { ! has_metadata || [ -z "$reason" ]; }; then
	check_source
fi
check_compilers

if [ -n "$reason" ]; then
	echo "KDIR=$kdir: rds_rdma is left out, as $reason" >&2
	echo rdma_ulp sdp
else
	echo rdma_ulp rds_rdma sdp
fi

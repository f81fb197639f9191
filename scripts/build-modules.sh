#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage: build-modules.sh KDIR OUTPUT [MAKE ARGUMENT...]
# Builds the modules for the kernel in KDIR, or says in one line what that kernel lacks.
set -euo pipefail
project=$(realpath "$(dirname "$0")/..")
kdir=${1/#\~\//$HOME/} output=$2
shift 2

refuse() {
	echo "KDIR=$kdir: $*" >&2
	exit 1
}

setting() {
	sed -n "s/^CONFIG_$1=\"\{0,1\}\([^\"]*\).*/\1/p" "$kdir/.config"
}

require() {
	[ -n "$(setting "$1")" ] || refuse "this kernel lacks CONFIG_$1, $2"
}

[ -d "$kdir" ] || refuse "no such directory"
[ -f "$kdir/.config" ] || refuse "not a configured kernel tree: it has no .config"

# A separate build directory points at its source.
source=$kdir
if [ -L "$kdir/source" ]; then
	source=$kdir/source
elif [ -f "$kdir/Makefile" ]; then
	included=$(sed -n 's|^include \(/.*\)/Makefile$|\1|p' "$kdir/Makefile" | head -1)
	source=${included:-$kdir}
fi

reason=$("$project/scripts/check-version.sh" "$source") || refuse "$reason"
require RUST "so it cannot load modules written in Rust"
require MODULES "so it cannot load modules"
require MODULE_UNLOAD "without which nothing counts the sockets that use a transport"
require RDS "the RDS core that this transport plugs into"
require INFINIBAND "the RDMA core"
require INFINIBAND_ADDR_TRANS "the RDMA connection manager (rdma_cm)"
[ "$(setting RDS_RDMA)" != y ] || refuse "the C transport is built in (CONFIG_RDS_RDMA=y): make it a module, or turn it off"
[ -f "$source/net/rds/rds.h" ] || refuse "the kernel's source is missing: net/rds/rds.h is needed, and headers alone lack it"
[ -f "$kdir/rust/libkernel.rmeta" ] || refuse "no Rust metadata (rust/libkernel.rmeta): build this kernel first"
[ -f "$kdir/Module.symvers" ] || refuse "no Module.symvers: run 'make modules' in this kernel first"

compiler=(gcc) toolchain=()
if [ -n "$(setting CC_IS_CLANG)" ]; then
	compiler=(clang)
	if [ -n "${LLVM:-}" ]; then
		compiler=() toolchain=("LLVM=$LLVM")
	elif [ -n "$(setting LD_IS_LLD)" ]; then
		toolchain=(LLVM=1)
	else
		toolchain=(CC=clang)
	fi
elif [ -n "${CROSS_COMPILE:-}" ]; then
	compiler=("${CROSS_COMPILE}gcc")
fi
for program in "${compiler[@]}" "${RUSTC:=rustc}" "${BINDGEN:=bindgen}"; do
	command -v "$program" >/dev/null || refuse "$program is missing: install the one that built this kernel"
done
wanted=$(setting RUSTC_VERSION_TEXT) found=$("$RUSTC" --version)
[ -z "$wanted" ] || [ "$wanted" = "$found" ] || refuse "this kernel was built by $wanted, and its modules must be too, not by $found"

mkdir -p "$output"
exec make -C "$kdir" -j"$(nproc)" M="$project" MO="$(realpath "$output")" "${toolchain[@]}" \
	RUSTC="$RUSTC" BINDGEN="$BINDGEN" "$@" modules

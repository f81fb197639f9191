#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage: make-metadata.sh KDIR SOURCE OUTPUT [MAKE ARGUMENT...]
# Makes OUTPUT a tree that builds Rust modules for a kernel whose headers, KDIR, lack the Rust metadata.
# Kconfig is never run: it follows the tools that are present, and would drop options that shape structures.
set -euo pipefail
kdir=$1 source=$2 output=$3
shift 3
# shellcheck source=scripts/kernel-tree.sh
. "$(dirname "$0")/kernel-tree.sh"

mkdir -p "$output"
for part in .config .kernelvariables Module.symvers arch include scripts tools; do
	[ ! -e "$kdir/$part" ] || cp -RH "$kdir/$part" "$output"
done
cd "$output"
ln -sfn "$source" source
printf 'KBUILD_OUTPUT = %s\ninclude %s/Makefile\n' "$output" "$source" >Makefile

if [ -n "$(setting X86)" ]; then
	"${RUSTC:-rustc}" --edition 2021 "$source/scripts/generate_rust_target.rs" -o scripts/generate_rust_target
	scripts/generate_rust_target <include/config/auto.conf >scripts/target.json
fi
# Only Kbuild reads this file. A module's BTF would describe none of its Rust, so neither vmlinux nor pahole is needed.
sed -i -e /^CONFIG_DEBUG_INFO_BTF_MODULES=/d -e 's/^CONFIG_\(PAHOLE_VERSION=.*\)/&\noverride \1/' include/config/auto.conf
exports=(rust/exports_{core,bindings,kernel}_generated.h)
# Nothing is linked from these objects, so they need neither debug information nor symbol versions.
# shellcheck disable=SC2016
make -C "$source" O="$output" -j"$(nproc)" "$@" may-sync-config= need-compiler=1 need-config=1 \
	CONFIG_DEBUG_INFO= CONFIG_MODVERSIONS= run-command \
	KBUILD_RUN_COMMAND='+$(MAKE) $(build)=rust rust/compiler_builtins.o '"${exports[*]}"

# A symbol's name holds a hash of the compiler, and the set of them follows the source and its configuration.
differing=$(comm -3 <(sed 's/.*(\(.*\));/\1/' "${exports[@]}" | grep ^_R | sort -u) \
	<(awk '$2 ~ /^_R/ && $3 == "vmlinux" { print $2 }' Module.symvers | sort -u) | wc -l)
if [ "$differing" != 0 ]; then
	rm rust/libkernel.rmeta
	refuse "$differing Rust symbols differ from this kernel's Module.symvers: use the source, rustc and bindgen that built it"
fi

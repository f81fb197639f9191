#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root: build-docs.sh MODULES OUTPUT
# Builds the rustdoc of the crates that another module can use, against their build in MODULES.
set -euo pipefail
modules=$1 output=$2

document() {
	RUSTC_BOOTSTRAP=1 RUST_MODFILE=rdma_ulp OBJTREE=/lab/kernel \
		rustdoc --edition=2021 --crate-type=rlib --crate-name "$1" "$2" \
		--out-dir "$output" --target=/lab/kernel/scripts/target.json --sysroot=/dev/null -Zunstable-options \
		-Zcrate-attr=no_std -Zcrate-attr='feature(arbitrary_self_types,asm_goto,generic_arg_infer,used_with_arg)' -Dwarnings -Dmissing_docs --cfg MODULE \
		@/lab/kernel/include/generated/rustc_cfg -L /lab/kernel/rust -L "$modules" \
		--extern kernel --extern pin_init --extern sys --extern portable "${@:3}"
}

document kernel_ext rust/kernel_ext/lib.rs
document rdma_ulp rust/rdma/lib.rs --extern kernel_ext

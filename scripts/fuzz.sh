#!/bin/sh
# SPDX-License-Identifier: GPL-2.0
# Runs each fuzz target in the toolchain root. Usage: fuzz.sh SECONDS SEED, where seed 0 is a random one.
set -eu
seconds=$1
seed=$2
version=0.12.0
tools=$CARGO_HOME/cargo-fuzz-$version
output=$PWD/build/fuzz

if [ ! -x "$tools/bin/cargo-fuzz" ]; then
	echo "fuzz: installing cargo-fuzz $version (about 2 minutes)" >&2
	cargo install --quiet --locked --debug --root "$tools" --target-dir /tmp/cargo-fuzz --version "$version" cargo-fuzz
fi
PATH=$tools/bin:$PATH

# The parsers have no unsafe code, so a sanitizer, which needs a nightly compiler, would find nothing more.
set -- --sanitizer none --debug-assertions --features libfuzzer --target-dir "$output/cargo"
echo "fuzz: building the targets" >&2
cargo fuzz build "$@"

targets=$(cargo fuzz list)
each=$((seconds / $(echo "$targets" | wc -l)))
[ "$each" -gt 0 ] || each=1
for target in $targets; do
	echo "fuzz: $target for $each s" >&2
	corpus=$output/corpus/$target
	log=$output/$target.log
	mkdir -p "$corpus"
	if ! cargo fuzz run "$@" "$target" "$corpus" -- -max_total_time="$each" -seed="$seed" -timeout=10 \
		-use_value_profile=1 -len_control=0 -max_len=1024 >"$log" 2>&1; then
		tail -n 60 "$log" >&2
		echo "fuzz: $target failed; the input is in fuzz/artifacts/$target" >&2
		exit 1
	fi
	grep '^Done ' "$log"
done

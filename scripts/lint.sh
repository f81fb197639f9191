#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root: lint.sh
# Runs every linter but the kernel's clippy, goes on after a failure, and fails if any did.
set -uo pipefail
UNSAFE_ALLOWED='^(rust/(sys|kernel_ext|rdma|rds|socket)/|tools/rds-socket/|tools/sdp-(preload/src|socket/src|run/src/bin/sdp-run)/ffi\.rs$)'
failed=()

# Without git, which a source archive lacks, and which may distrust a checkout of another owner.
mapfile -t everything < <(find . \( -name .git -o -name build -o -name target -o -name __pycache__ -o -name corpus \
	-o -name artifacts \) -prune -o -type f -printf '%P\n' | sort)

named() {
	printf '%s\n' "${everything[@]}" | grep -E "$1"
}

# Usage: each PATTERN COMMAND...
each() {
	local files
	mapfile -t files < <(named "$1")
	[ ${#files[@]} = 0 ] || "${@:2}" "${files[@]}"
}

check() {
	echo "lint: $1" >&2
	"${@:2}" || failed+=("$1")
}

licensed() {
	local file status=0
	for file; do
		if ! head -3 "$file" | grep -q 'SPDX-License-Identifier: GPL-2.0'; then
			echo "$file: no SPDX line"
			status=1
		fi
	done
	return $status
}

unsafe_is_confined() {
	local files
	mapfile -t files < <(printf '%s\n' "$@" | grep -Ev "$UNSAFE_ALLOWED")
	! grep -nHP '^(?:(?!//).)*(\bunsafe\s*($|[{(]|fn\b|impl\b|trait\b|extern\b)|allow\(unsafe_code\))' "${files[@]}"
}

# Closing one of its files after rmmod is a use after free.
avoids_kernel_debugfs() {
	! grep -nHP '^(?:(?!//).)*\bkernel::debugfs\b' "$@"
}

check SPDX each '\.(rs|py|sh|c|h|go|toml|ya?ml|config|txt|lua|md|svg|mk)$|(^|/)(Makefile|Kbuild|Kconfig)$|^\.ci/run$' licensed
check unsafe each '\.rs$' unsafe_is_confined
check debugfs each '\.rs$' avoids_kernel_debugfs
check imports each '^rust/[^/]+/lib\.rs$' scripts/import_circles.py
check rustfmt each '\.rs$' rustfmt --check --edition 2021
check clippy cargo clippy --quiet --locked --workspace --all-targets -- -D warnings
check shellcheck each '\.sh$|^\.ci/run$' shellcheck --external-sources
check flake8 each '\.py$' flake8
check mypy mypy
check clang-format each '\.[ch]$' clang-format --dry-run --Werror --style="file:$KSRC/.clang-format"
check "C warnings" scripts/build-programs.sh "$PWD/build/bin"

if [ ${#failed[@]} != 0 ]; then
	echo "lint: failed: ${failed[*]}" >&2
	exit 1
fi

#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Prints, for each kernel crate, its lines of code and its unsafe blocks, functions and implementations.
set -euo pipefail
cd "$(dirname "$0")/../rust"

echo '| Crate | Lines | Blocks | Functions | Implementations |'
echo '|---|--:|--:|--:|--:|'
for crate in */; do
	code=$(find "$crate" -name tests -prune -o -name '*.rs' -exec cat {} + | grep -Ev '^\s*(//|$)')
	printf '| %s | %s' "${crate%/}" "$(wc -l <<<"$code")"
	for kind in '\{' '(extern "C" )?fn\b' '(impl|trait)\b'; do
		printf ' | %s' "$({ grep -Eo "\bunsafe $kind" <<<"$code" || true; } | wc -l)"
	done
	echo ' |'
done

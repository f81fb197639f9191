#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, from the checkout: install.sh modules|tools|uninstall
# The Makefile sets KDIR, O, PREFIX and DESTDIR.
set -euo pipefail
shopt -s nullglob
umask 022
MODULES=(rdma_ulp rds_rdma sdp)
declare -A COMPLETIONS=(
	[bash]=bash-completion/completions/rdsctl
	[zsh]=zsh/site-functions/_rdsctl
	[fish]=fish/vendor_completions.d/rdsctl.fish
)
# Not every shell expands the ~ in make's arguments.
root=${DESTDIR:-}
root=${root/#\~\//$HOME/}
: "${PREFIX:?is set by the Makefile}"
prefix=$root${PREFIX/#\~\//$HOME/}

refuse() {
	echo "$*" >&2
	exit 1
}

find_release() {
	KDIR=${KDIR/#\~\//$HOME/}
	if [ -f "$KDIR/include/config/kernel.release" ]; then
		release=$(<"$KDIR/include/config/kernel.release")
	elif [[ $KDIR =~ /lib/modules/([^/]+)/build/?$ ]]; then
		release=${BASH_REMATCH[1]}
	else
		refuse "KDIR=$KDIR: cannot tell this kernel's release: it has no include/config/kernel.release"
	fi
	updates=$root/lib/modules/$release/updates
}

# A staged tree has no modules of the kernel's own to index.
reindex() {
	if [ -d "$root/lib/modules/$release/kernel" ]; then
		PATH=$PATH:/usr/sbin:/sbin depmod -b "${root:-/}" "$release"
	fi
}

install_modules() {
	local built=("${MODULES[@]/%/.ko}") file
	built=("${built[@]/#/"$O/"}")
	find_release
	# They must be of one build, so none is replaced unless all are there.
	for file in "${built[@]}"; do
		[ -f "$file" ] || refuse "$file has not been built"
	done
	install -D -m 644 -t "$updates" "${built[@]}"
	reindex
}

install_tools() {
	local programs=${CARGO_TARGET_DIR:-target}/release shell
	local rdsctl=$programs/rdsctl
	install -D -s -t "$prefix/bin" "$rdsctl" "$programs/sdp-run"
	install -D -s -m 644 -t "$prefix/lib/sdp-run" "$programs/libsdp_preload.so"
	mkdir -p "$prefix/share/man/man1"
	"$rdsctl" manual "$prefix/share/man/man1"
	"$programs/sdp-run" --manual >"$prefix/share/man/man1/sdp-run.1"
	for shell in "${!COMPLETIONS[@]}"; do
		"$rdsctl" completions "$shell" | install -D -m 644 /dev/stdin "$prefix/share/${COMPLETIONS[$shell]}"
	done
}

uninstall() {
	local module removed=
	find_release
	for module in "${MODULES[@]}"; do
		if [ -e "$updates/$module.ko" ]; then
			rm -f "$updates/$module.ko"
			removed=yes
		fi
	done
	# Whoever installed only the tools may have no right to the modules' index.
	[ -z "$removed" ] || reindex
	rm -f "$prefix/bin/rdsctl" "$prefix"/share/man/man1/rdsctl{,-*}.1 "${COMPLETIONS[@]/#/"$prefix/share/"}"
	rm -f "$prefix"/{bin/sdp-run,lib/sdp-run/libsdp_preload.so,share/man/man1/sdp-run.1}
	[ ! -d "$prefix/lib/sdp-run" ] || rmdir --ignore-fail-on-non-empty "$prefix/lib/sdp-run"
}

case $1 in
modules) install_modules ;;
tools) install_tools ;;
uninstall) uninstall ;;
*) refuse "usage: install.sh modules|tools|uninstall" ;;
esac

#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, from the checkout: install.sh modules|tools|uninstall
# The Makefile sets KDIR, O, PREFIX and DESTDIR.
set -euo pipefail
shopt -s nullglob
MODULES=(rdma_ulp rds_rdma)
declare -A COMPLETIONS=(
	[bash]=bash-completion/completions/rdsctl
	[zsh]=zsh/vendor-completions/_rdsctl
	[fish]=fish/vendor_completions.d/rdsctl.fish
)
root=${DESTDIR:-}
prefix=$root$PREFIX

refuse() {
	echo "$*" >&2
	exit 1
}

find_release() {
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
	find_release
	for module in "${MODULES[@]}"; do
		install -D -m 644 "$O/$module.ko" "$updates/$module.ko"
	done
	reindex
}

install_tools() {
	local rdsctl=${CARGO_TARGET_DIR:-target}/release/rdsctl shell
	umask 022
	install -D -s "$rdsctl" "$prefix/bin/rdsctl"
	mkdir -p "$prefix/share/man/man1"
	"$rdsctl" manual "$prefix/share/man/man1"
	for shell in "${!COMPLETIONS[@]}"; do
		"$rdsctl" completions "$shell" | install -D -m 644 /dev/stdin "$prefix/share/${COMPLETIONS[$shell]}"
	done
}

uninstall() {
	find_release
	for module in "${MODULES[@]}"; do
		rm -f "$updates/$module.ko"
	done
	reindex
	rm -f "$prefix/bin/rdsctl" "$prefix"/share/man/man1/rdsctl{,-*}.1 "${COMPLETIONS[@]/#/"$prefix/share/"}"
}

case $1 in
modules) install_modules ;;
tools) install_tools ;;
uninstall) uninstall ;;
*) refuse "usage: install.sh modules|tools|uninstall" ;;
esac

#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, from the checkout: install.sh modules|packaged-loader|tools|uninstall
# The Makefile sets KDIR, O, PREFIX and DESTDIR. MODULE_KEY and MODULE_CERT may name a key to sign with.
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

# Root runs it, so it is not under PREFIX, which may be a user's.
loader=$root/etc/modprobe.d/zz-rds-rust.sh
loader_conf=$root/etc/modprobe.d/zz-rds-rust.conf
kdir=${KDIR:-}
kdir=${kdir/#\~\//$HOME/}
# shellcheck source=scripts/kernel-tree.sh
. scripts/kernel-tree.sh

find_release() {
	if [ -f "$kdir/include/config/kernel.release" ]; then
		release=$(<"$kdir/include/config/kernel.release")
	elif [[ $kdir =~ /lib/modules/([^/]+)/build/?$ ]]; then
		release=${BASH_REMATCH[1]}
	else
		refuse "cannot tell this kernel's release: it has no include/config/kernel.release"
	fi
	updates=$root/lib/modules/$release/updates
}

# A staged tree has no modules of the kernel's own to index.
reindex() {
	if [ -d "$root/lib/modules/$release/kernel" ]; then
		PATH=$PATH:/usr/sbin:/sbin depmod -b "${root:-/}" "$release"
	fi
}

# Sets key and certificate, or neither: the user's, the kernel tree's own, or that of DKMS.
find_key() {
	local own
	key='' certificate=''
	[ -n "$(setting MODULE_SIG)" ] || return 0
	own=$(setting MODULE_SIG_KEY)
	[[ $own == /* ]] || own=$kdir/$own
	if [ -n "${MODULE_KEY:-}" ]; then
		key=$MODULE_KEY certificate=${MODULE_CERT:-$MODULE_KEY}
	elif [ -f "$own" ] && [ -f "$kdir/certs/signing_key.x509" ]; then
		key=$own certificate=$kdir/certs/signing_key.x509
	elif [ -r "$root/var/lib/dkms/mok.key" ]; then
		key=$root/var/lib/dkms/mok.key certificate=$root/var/lib/dkms/mok.pub
	fi
}

enforces_signatures() {
	[ -z "$(setting MODULE_SIG_FORCE)" ] || return 0
	[ -z "$root" ] && [ "$release" = "$(uname -r)" ] &&
		grep -qsE '^Y$|\[(integrity|confidentiality)\]' /sys/module/module/parameters/sig_enforce /sys/kernel/security/lockdown
}

install_loader() {
	install -D scripts/packaging/load-module.sh "$loader"
	sed "s|@LOADER@|'${loader#"$root"}'|" scripts/packaging/modprobe.conf | install -D -m 644 /dev/stdin "$loader_conf"
}

install_modules() {
	local file
	find_release
	find_key
	if [ -z "$key" ] && enforces_signatures; then
		refuse "this kernel enforces signatures, and there is no key: name one that it trusts as MODULE_KEY= and MODULE_CERT="
	fi
	stage=$(mktemp -d)
	trap 'rm -rf "$stage"' EXIT
	# They must be of one build, so none is replaced unless all are ready. Some kernels get no rds_rdma.
	for file in "${MODULES[@]/%/.ko}"; do
		if [ -f "$O/$file" ]; then
			cp "$O/$file" "$stage"
			[ -z "$key" ] || "$kdir/scripts/sign-file" "$(setting MODULE_SIG_HASH)" "$key" "$certificate" "$stage/$file"
		elif [ "$file" != rds_rdma.ko ]; then
			refuse "$O/$file has not been built"
		fi
	done
	install_loader
	rm -f "$updates/rds_rdma.ko"
	install -D -m 644 -t "$updates" "$stage"/*.ko
	reindex
}

install_tools() {
	local programs=${CARGO_TARGET_DIR:-target}/release shell
	local rdsctl=$programs/rdsctl
	install -D -s -t "$prefix/bin" "$rdsctl" "$programs/sdp-run"
	install -D -s -m 644 -t "$prefix/lib/sdp-run" "$programs/libsdp_preload.so"
	install -D -m 644 -t "$prefix/share/rds-rust" monitoring/alerts.yml
	mkdir -p "$prefix/share/man/man1"
	"$rdsctl" manual "$prefix/share/man/man1"
	"$programs/sdp-run" --manual >"$prefix/share/man/man1/sdp-run.1"
	for shell in "${!COMPLETIONS[@]}"; do
		"$rdsctl" completions "$shell" | install -D -m 644 /dev/stdin "$prefix/share/${COMPLETIONS[$shell]}"
	done
}

uninstall() {
	local module directory removed=
	find_release
	for module in "${MODULES[@]}"; do
		if [ -e "$updates/$module.ko" ]; then
			rm -f "$updates/$module.ko"
			removed=yes
		fi
	done
	# Whoever installed only the tools may have no right to the modules' index.
	[ -z "$removed" ] || reindex
	# Every kernel's modules share the loader.
	if [ -e "$loader" ] && ! compgen -G "$root/lib/modules/*/updates/rdma_ulp.ko" >/dev/null; then
		rm -f "$loader_conf" "$loader"
	fi
	rm -f "$prefix/bin/rdsctl" "$prefix"/share/man/man1/rdsctl{,-*}.1 "${COMPLETIONS[@]/#/"$prefix/share/"}"
	rm -f "$prefix"/{bin/sdp-run,lib/sdp-run/libsdp_preload.so,share/man/man1/sdp-run.1}
	rm -f "$prefix/share/rds-rust/alerts.yml"
	for directory in "$prefix"/{lib/sdp-run,share/rds-rust}; do
		[ ! -d "$directory" ] || rmdir --ignore-fail-on-non-empty "$directory"
	done
}

case $1 in
modules) install_modules ;;
packaged-loader) loader=$prefix/lib/rds-rust/load-module loader_conf=$prefix/lib/modprobe.d/zz-rds-rust.conf install_loader ;;
tools) install_tools ;;
uninstall) uninstall ;;
*) refuse "usage: install.sh modules|packaged-loader|tools|uninstall" ;;
esac

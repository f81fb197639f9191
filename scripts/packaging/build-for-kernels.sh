#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the DKMS package's source: build-for-kernels.sh [RELEASE...]
# Has DKMS build and install the modules for each kernel that lacks them. A kernel that cannot have them is
# skipped with the reason, and never fails the installation that called this.
set -uo pipefail
shopt -s nullglob
project=$(realpath "$(dirname "$0")/../..")
package=rds-rust/${project##*-}
# shellcheck source=scripts/kernel-tree.sh
. "$project/scripts/kernel-tree.sh"

say() {
	echo "rds-rust: $*"
}

serve() {
	local release=$1 kdir=/lib/modules/$1/build said note
	local skipped="skipping Linux $release, which keeps its own rds_rdma:"
	# DKMS does not notice that a kernel has been replaced under the same name.
	for note in /var/lib/dkms/"$package/$release"/*/fingerprint; do
		[ ! -e "$kdir" ] || [ "$(<"$note")" = "$(fingerprint)" ] || dkms unbuild "$package" -k "$release"
	done
	[[ $(dkms status "$package" -k "$release") != *": installed"* ]] || return
	said=$(unsupported_release "$release")
	if [ -n "$said" ]; then
		say "$skipped $said"
	elif [ ! -e "$kdir" ]; then
		say "$skipped it has no headers: install the package linux-headers-$release"
	elif ! said=$("$project/scripts/check-kernel.sh" "$kdir" 2>&1 >/dev/null); then
		say "$skipped ${said#*: }"
	else
		say "building for Linux $release, which takes a few minutes${said:+; ${said#*: }}"
		dkms install "$package" -k "$release" && return
		local log=/var/lib/dkms/$package/build/make.log
		said=$(sed -n 's/^KDIR=[^:]*: //p' "$log" | tail -1)
		say "$skipped ${said:-the build failed, as $log shows}"
	fi
}

if [ -e /etc/dkms/no-autoinstall ]; then
	say "building nothing, as /etc/dkms/no-autoinstall asks"
	exit 0
fi
if [ $# = 0 ]; then
	# Headers alone are no kernel.
	for index in /lib/modules/*/modules.order; do
		set -- "$@" "$(basename "${index%/*}")"
	done
fi
for release; do
	serve "$release"
done
exit 0

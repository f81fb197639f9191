#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in a clean Debian root that is thrown away: apt-steps.sh STEP
# What an operator does with apt. A guest that runs on the same root would take an hour over the builds.
set -eEuo pipefail
trap 'echo "apt-steps: line $LINENO failed: $BASH_COMMAND" >&2' ERR
export DEBIAN_FRONTEND=noninteractive

apt() {
	apt-get -qq -y --no-install-recommends -o APT::Sandbox::User=root -o Dpkg::Use-Pty=0 "$@" 2>&1 | tee /tmp/said |
		grep -Ev '^(Selecting|Preparing|Unpacking|Setting up|\(Reading)' || [ "${PIPESTATUS[0]}" = 0 ]
}

# Usage: skipped RELEASE REASON
skipped() {
	grep -F "rds-rust: skipping Linux $1," /tmp/said | grep -q "$2"
	[ ! -e "/lib/modules/$1/updates" ]
	[ -z "$(dpkg --audit)" ]
}

# Usage: add_kernel RELEASE REASON
add_kernel() {
	apt install "linux-image-$1" "linux-headers-$1"
	skipped "$1" "$2"
	compgen -G "/lib/modules/$1/kernel/net/rds/rds_rdma.ko*" >/dev/null
	apt purge "linux-image-$1" "linux-headers-$1"
}

# Usage: install_package_of_kernel RELEASE VERSION
install_package_of_kernel() {
	printf '%s\n' "Package: linux-image-$1" "Version: $2" "Architecture: all" "Maintainer: root <root@localhost>" \
		"Description: made by a test" >/tmp/package/DEBIAN/control
	dpkg-deb -Znone --build /tmp/package /tmp/other.deb
	apt install /tmp/other.deb
}

# The same headers under another name get the modules. They are then replaced by ones with a Rust symbol
# renamed, which only the build can tell.
add_and_replace_kernel() {
	local other=${release%%+*}-other
	local modules=/tmp/package/usr/lib/modules/$other
	mkdir -p "$modules" /tmp/package/DEBIAN
	cp -RL "/lib/modules/$release/build" "$modules"
	touch "$modules/modules.order"
	install_package_of_kernel "$other" 1
	[[ $(dkms status -k "$other") == *": installed" ]]
	sed -i '0,/\t_R/s//\t_Rother/' "$modules/build/Module.symvers"
	install_package_of_kernel "$other" 2
	skipped "$other" "2 Rust symbols differ"
	apt purge "linux-image-$other"
}

installed() {
	[[ $(dkms status) == "rds-rust/$1, $release, x86_64: installed" ]]
	for module in rdma_ulp rds_rdma sdp; do
		[[ $(modinfo -k "$release" -F version $module) == "$1"+* ]]
		[ -n "$(modinfo -k "$release" -F signer $module)" ]
	done
	[ -z "$(dpkg --verify "linux-modules-$release")" ]
}

[ "$1" = kernel ] || release=$(</lab/run/release)
case $1 in
kernel)
	scripts/backports.sh /etc/apt/sources.list >/etc/apt/sources.list.d/backports.list
	apt update
	apt install -t "$(cut -d ' ' -f 3 /etc/apt/sources.list.d/backports.list)" "linux-image-$(</lab/run/release)"
	;;
first | later)
	apt install "/lab/run/$1"/*.deb
	installed "$(dpkg-query --show --showformat='${Version}' rds-rust-dkms)"
	;;
other-kernels)
	stable=$(apt-cache depends linux-image-amd64 | sed -n 's/.*Depends: linux-image-//p')
	add_kernel "$stable" "is not supported"
	if older=$(apt-cache pkgnames "linux-image-${release%.*}." | grep -P '\d-amd64$' | grep -vF "$release" | sort -V | head -1); then
		add_kernel "${older#linux-image-}" "run 'apt install linux-source-"
	else
		echo "apt-steps: Debian offers no other point release to be refused"
	fi
	add_and_replace_kernel
	# With the source gone, modules that were removed could not be built again.
	mv /usr/src/linux-source-*.tar.xz /tmp
	dpkg-reconfigure rds-rust-dkms
	mv /tmp/linux-source-*.tar.xz /usr/src
	installed "$(dpkg-query --show --showformat='${Version}' rds-rust-dkms)"
	;;
remove)
	apt remove rds-rust-dkms rds-rust-tools
	[ ! -e /usr/bin/rdsctl ]
	[ ! -e "/lib/modules/$release/updates" ]
	[ -z "$(dpkg --verify "linux-modules-$release")" ]
	;;
esac

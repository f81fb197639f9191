# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Sourced by the scripts that look into a kernel's build tree or headers, which they name in $kdir.
# shellcheck disable=SC2034,SC2154
SUPPORTED=7.3
PACKAGED_SOURCE=/usr/src/linux-source-$SUPPORTED.tar.xz

refuse() {
	echo "KDIR=$kdir: $*" >&2
	exit 1
}

setting() {
	sed -n "s/^CONFIG_$1=\"\{0,1\}\([^\"]*\).*/\1/p" "$kdir/.config"
}

# Prints Kbuild's srctree. A separate build directory, and Debian's headers, point at it.
srctree() {
	local included=
	if [ -L "$kdir/source" ]; then
		included=$kdir/source
	elif [ -f "$kdir/Makefile" ]; then
		included=$(sed -n 's|^include \(/.*\)/Makefile$|\1|p' "$kdir/Makefile" | head -1)
	fi
	echo "${included:-$kdir}"
}

# Differs between two builds of a kernel, even under one release name.
fingerprint() {
	(cd "$kdir" && cat .config Module.symvers && find include/generated/ -name utsversion.h -exec cat {} + 2>/dev/null) | cksum
}

has_metadata() {
	[ -f "$kdir/rust/libkernel.rmeta" ]
}

# Prints the kernel's whole source, a directory or an archive, or nothing if there is none.
whole_source() {
	if [ -f "$(srctree)/net/rds/rds.h" ]; then
		srctree
	elif [ -n "${KERNEL_SRC:-}" ]; then
		realpath -m "${KERNEL_SRC/#\~\//$HOME/}"
	elif [ -f $PACKAGED_SOURCE ]; then
		echo $PACKAGED_SOURCE
	fi
}

# Usage: version_of SOURCE
# Prints a version such as 7.3.8.
version_of() {
	if [ -d "$1" ]; then
		cat "$1/Makefile"
	else
		tar -xOf "$1" --occurrence --wildcards --no-wildcards-match-slash '*/Makefile'
	fi | awk '$2 == "=" { is[$1] = $3 } END { print is["VERSION"] "." is["PATCHLEVEL"] "." is["SUBLEVEL"] + 0 }'
}

# Usage: unsupported SOURCE_DIRECTORY
# Prints why we do not support this kernel, or nothing.
unsupported() {
	[ ! -f "$1/Makefile" ] || unsupported_release "$(version_of "$1")"
}

# The same, for a name such as 7.3.8+deb13-amd64.
unsupported_release() {
	local series why=
	series=$(grep -oE '^[0-9]+\.[0-9]+' <<<"$1") || return 0
	case $series in
	"$SUPPORTED") return 0 ;;
	7.2) why=": its RDS core may sleep when a completion frees a message, and its Rust API lacks kernel::module::this_module" ;;
	7.5) why=": its RDS core counts references to connections, so a transport must call rds_conn_wait_conns_freed" ;;
	esac
	echo "Linux $series is not supported, only Linux $SUPPORTED$why"
}

# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# virtme-ng's init is a bash script, and reads this first through BASH_ENV. Under emulation every
# program that it starts is dear, so the steps that our guests do not need become empty functions.
unset BASH_ENV

systemd-tmpfiles() { :; }
/usr/lib/systemd/systemd-udevd() { :; }
install() { :; }
touch() { :; }
chmod() { :; }
mktemp() { echo /dev/null; }
sync() { :; }
poweroff() { busybox poweroff -f; }

grep() { [[ $* != */proc/cmdline ]] && command grep "$@"; }

mount() {
	case ${*: -1} in
	/etc/?* | /var/* | /sys/kernel/config | /sys/kernel/security) ;;
	*) command mount "$@" ;;
	esac
}

# All that we need of udev is the names of the serial ports.
udevadm() {
	[ "$1" = settle ] || return 0
	local name port wanted=7
	# The init mounts its overlays in the background, and never waits for them.
	wait
	mkdir /dev/virtio-ports
	while ((wanted)); do
		for port in /sys/class/virtio-ports/*; do
			if read -r name <"$port/name" && [ ! -e "/dev/virtio-ports/$name" ]; then
				ln -s "../${port##*/}" "/dev/virtio-ports/$name"
				wanted=$((wanted - 1))
			fi 2>/dev/null
		done
	done
}

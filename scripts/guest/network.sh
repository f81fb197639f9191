#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Gives a new guest its addresses and RDMA devices.
set -euo pipefail

has_ipv6() {
	[ -e /proc/net/if_inet6 ]
}

# Runs the `ip` commands of standard input, but for those that name an IPv6 address in a kernel without it.
configure() {
	if has_ipv6; then
		ip -batch -
	else
		sed /::/d | ip -batch -
	fi
}

# Usage: end DEVICE PREFIX4 PREFIX6 ADDR ADDR6 LINKLOCAL PEER PEER6 PEER_LINKLOCAL PEER_MAC
# Neighbours are fixed, so that a lost packet is never a failure inside the sender, which rxe does not survive.
end() {
	! has_ipv6 || echo "link set $1 addrgenmode none"
	echo "link set $1 mtu $MTU up
		address add $4/$2 dev $1
		neighbour replace $7 lladdr ${10} dev $1 nud permanent
		address add $5/$3 dev $1 nodad noprefixroute
		address add $6/64 dev $1 nodad
		neighbour replace $8 lladdr ${10} dev $1 nud permanent
		neighbour replace $9 lladdr ${10} dev $1 nud permanent"
}

# Usage: across ADDR6 OWNER OTHER
# IPv6 heeds the device that a sender asks for only among routes of one metric, so the local route loses its lead.
across() {
	echo "route del local $1 dev $2 table local metric 0
		route append local $1 dev $2 table local metric 1
		route append $1 dev $3 table local metric 1"
}

# Usage: await_local DEVICE ADDR6 LINKLOCAL
# A worker installs the local route of an IPv6 address, some time after the address has been added.
await_local() {
	local routes
	has_ipv6 || return 0
	until routes=$(ip -6 route show table local dev "$1") && [[ $routes == *"local $2 "* && $routes == *"local $3 "* ]]; do
		sleep 0.1
	done
}

a=("$ADDR_A" "$ADDR6_A" "$LINKLOCAL_A")
b=("$ADDR_B" "$ADDR6_B" "$LINKLOCAL_B")

if [ "$GUESTS" = 1 ]; then
	# Both ends share a namespace, as RDS demands, so each packet comes from a local address.
	echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
	configure <<-END
		link add $NETDEV_A address $MAC_A type veth peer name $NETDEV_B address $MAC_B
		$(end "$NETDEV_A" 32 128 "${a[@]}" "${b[@]}" "$MAC_B")
		$(end "$NETDEV_B" 32 128 "${b[@]}" "${a[@]}" "$MAC_A")
		route add $ADDR_B dev $NETDEV_A
		route add $ADDR_A dev $NETDEV_B
	END
	await_local "$NETDEV_A" "$ADDR6_A" "$LINKLOCAL_A"
	await_local "$NETDEV_B" "$ADDR6_B" "$LINKLOCAL_B"
	configure <<-END
		$(across "$ADDR6_A" "$NETDEV_A" "$NETDEV_B")
		$(across "$ADDR6_B" "$NETDEV_B" "$NETDEV_A")
	END
	rdma link add "$RDMA_DEV_A" type "$LINK" netdev "$NETDEV_A"
	rdma link add "$RDMA_DEV_B" type "$LINK" netdev "$NETDEV_B"
else
	if [ "$ROLE" = a ]; then
		ends=("${a[@]}" "${b[@]}")
	else
		ends=("${b[@]}" "${a[@]}")
	fi
	configure <<-END
		$(end "$NETDEV" 24 64 "${ends[@]}" "$PEER_MAC")
		route add $LOCAL_ADDR6/64 dev $NETDEV
		address add $CONTROL_LOCAL_ADDR/24 dev eth1
		link set eth1 up
	END
	await_local "$NETDEV" "$LOCAL_ADDR6" "$LOCAL_LINKLOCAL"
	rdma link add "$RDMA_DEV" type "$LINK" netdev "$NETDEV"
fi

# SPDX-License-Identifier: GPL-2.0
"""Address families, one's own address, TOS lanes, and addresses that cannot be bound."""
import errno
import os
import socket

from lib import uapi
from lib.checks import check, check_equal, fails_with
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.registry import test
from lib.traffic import Flow, connect, exchange, ping_pong


@test(adds_connections=True)
def ipv6(a, b):
    exchange(a.socket("address6"), b.socket("address6"))
    check(a.connected(b.address6), "no IPv6 connection is up")


@test(adds_connections=True)
def link_local(a, b):
    exchange(a.socket("link_local"), b.socket("link_local"))
    check(a.connected(b.link_local), "no link-local connection is up")


@test()
@ksft_variants([KsftNamedVariant("ipv4", "address"), KsftNamedVariant("ipv6", "address6")])
def own(a, address):
    before = a.count("ib_rx_cq_event")
    exchange(a.socket(address), a.socket(address))
    check(a.count("ib_rx_cq_event") > before, "the messages did not go through the device")


@test(adds_connections=True)
def lanes(a, b):
    lanes = 0, 1, 255
    flows = [Flow(a.socket(tos=tos), b.socket(), count=12) for tos in lanes]
    for flow in flows:
        flow.finish()
    for host, far in (a, b), (b, a):
        check_equal(len({host.ib_connection(far.address, tos) for tos in lanes}), len(lanes), "connections")


@test()
def chosen_by_default(a, b):
    """A program that names no transport gets this one."""
    left, _ = connect(a, b, transport=None)
    check_equal(left.transport(), uapi.TRANSPORT_IB, "transport")
    check_equal({found.transport for found in a.connections(b.address)}, {"infiniband"}, "the transport's name")


def check_unbindable(host, address, **options):
    with fails_with(errno.ENOPROTOOPT):
        host.socket(address, **options)
    with fails_with(errno.EADDRNOTAVAIL):
        host.socket(address, transport=None, **options)


@test()
def plain_ethernet(a):
    a.run_afterwards("ip link delete rds_plain")
    for command in "link add rds_plain type dummy", "address add 10.87.9.1/24 dev rds_plain", "link set rds_plain up":
        a.run(f"ip {command}")
    check_unbindable(a, "10.87.9.1")


@test()
def not_ours_to_bind(a):
    check_unbindable(a, "10.87.9.9")
    check_unbindable(a, "fd7e:57::99")
    for scope in socket.if_nametoindex("lo"), 9999:
        check_unbindable(a, "link_local", scope=scope)
    ping_pong(a.socket(), a.socket())


def bind_in_new_namespace(host):
    os.unshare(os.CLONE_NEWNET)
    host.run("ip link set lo up")
    host.run(f"ip address add {host.address}/32 dev lo")
    with fails_with(errno.EADDRNOTAVAIL):
        host.socket(transport=None)
    with socket.socket(uapi.AF_RDS, socket.SOCK_SEQPACKET) as sock, fails_with(errno.EPROTOTYPE):
        sock.setsockopt(uapi.SOL_RDS, uapi.TRANSPORT, uapi.TRANSPORT_IB)


@test()
def other_namespace(a):
    a.start(bind_in_new_namespace).result()

# SPDX-License-Identifier: GPL-2.0
"""A Hello's addresses must fit the port and the partition that it came by."""
import errno
import ipaddress
import socket

from lib import network
from lib.checks import check_equal, during, fails_with
from lib.host import Host
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.module import LAYER_DEBUGFS
from lib.registry import test
from lib.stream import Stream
from lib.stream_traffic import CounterDelta, join, listen, ping_pong

SWITCHED = ["sdp", "two guests", "rxe", "test build"]
OTHER = "rds_other0"
LIMITED_MEMBER, OTHER_PARTITION = 0x7fff, 0x8001


def add_other_interface(host: Host) -> int:
    host.run_afterwards(f"ip link delete {OTHER}")
    host.run(f"ip link add {OTHER} type veth peer name rds_other1")
    for netdev in OTHER, "rds_other1":
        host.run(f"ip link set {netdev} up")
    return socket.if_nametoindex(OTHER)


def give_address(host: Host, address: str) -> None:
    network.add_address(address, OTHER)


def arrive(host: Host, how: str = "") -> None:
    """Has the host take requests as if they came over InfiniBand."""
    host.change(f"{LAYER_DEBUGFS}/arrival", f"infiniband {how}")


def check_refused(server: Host, client: Stream, name: tuple) -> None:
    delta = CounterDelta(server)
    with fails_with(errno.ECONNREFUSED):
        client.connect_to(name)
    check_equal(delta["reject_wrong_address"], 1, "requests refused for their addresses")


@test(needs=SWITCHED)
@ksft_variants([KsftNamedVariant("ipv4", "address"), KsftNamedVariant("ipv6", "address6")])
def on_infiniband(a: Host, b: Host, address: str) -> None:
    listener, other = listen(b, address), b.call(add_other_interface)
    name, is_ipv6 = listener.getsockname(), address == "address6"
    # It is wider than the link's own route, which replies still take.
    route = f"{ipaddress.ip_interface((getattr(a, address), 16)).network} dev {OTHER}"
    arrive(b)
    ping_pong(*join(a, listener))
    arrive(b, f"pkey={LIMITED_MEMBER}")
    ping_pong(*join(a, listener))
    with during("a request for another partition than it came by"):
        arrive(b, f"pkey={OTHER_PARTITION}")
        check_refused(b, a.stream(is_ipv6), name)
    arrive(b, f"interface={other}")
    with during("a destination on another interface"):
        b.run(f"ip route add {route}")
        check_refused(b, a.stream(is_ipv6), name)
    b.call(give_address, name[0])
    ping_pong(*join(a, listener))
    with during("a source that is not reached through the interface"):
        b.run(f"ip route delete {route}")
        check_refused(b, a.stream(is_ipv6), name)


@test(needs=["sdp", "rxe", "test build"])
def own_address_from_another_port(a: Host) -> None:
    near, far = a.add_second_link("rxe")
    listener = listen(a, far)
    arrive(a)
    ping_pong(*join(a, listener))
    client = a.stream()
    client.bind((near, 0))
    check_refused(a, client, listener.getsockname())


@test(needs=["sdp", "two guests", "siw"])
def on_iwarp(a: Host, b: Host) -> None:
    """TCP delivers to any address of the host, whichever interface a packet comes by."""
    elsewhere = "10.87.9.2"
    b.call(add_other_interface)
    b.call(give_address, elsewhere)
    a.run_afterwards(f"ip route delete {elsewhere}")
    a.run(f"ip route add {elsewhere} via {b.address}")
    listener = listen(b, elsewhere)
    check_refused(b, a.stream(), listener.getsockname())

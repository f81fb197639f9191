# SPDX-License-Identifier: GPL-2.0
"""The connection manager picks a local port without regard to TCP, from which siw then has to get it."""
import errno

from lib.checks import check_equal, during, fails_with, wait_for
from lib.dut import Dut
from lib.host import Host
from lib.registry import test
from lib.stream import Stream
from lib.stream_traffic import drops, join, listen, ping_pong
from lib.traffic import exchange

PORTS = range(29000, 29200)
CONNECTS = 12


def occupy(host: Host, step: int) -> list[Stream]:
    """Narrows the choice of local ports, and has TCP listen on every step-th of them."""
    host.change("/proc/sys/net/ipv4/ip_local_port_range", f"{PORTS[0]} {PORTS[-1]}")
    return [Stream(sdp=False).set(SO_REUSEADDR=1).listen_on(host.address, port) for port in PORTS[::step]]


@test(ours="ab", needs=["siw", "two guests"], adds_connections=True)
def rds_finds_a_free_one(a: Host, b: Host) -> None:
    holders = a.call(occupy, 2)
    sink = b.socket()
    for tos in range(CONNECTS):
        a.socket(tos=tos).send(sink.name, b"through")
        sink.expect(b"through")
    check_equal(a.count("ib_drop_"), 0, f"drops with {len(holders)} ports taken")


@test(ours="ab", needs=["siw", "two guests", "own driver id"])
def rds_waits_for_a_free_one(a: Host, b: Host) -> None:
    holders = a.call(occupy, 1)
    left, right = a.socket(), b.socket()
    left.send(right.name, b"kept")
    wait_for(lambda: a.count("ib_drop_no_port"), "the attempt to be given up")
    for holder in holders[::2]:
        holder.close()
    right.expect(b"kept")
    exchange(left, right)


@test(ours="ab", needs=["siw", "two guests"])
def peer_finds_a_free_one(a: Host, b: Host) -> None:
    """Any other test with the peer would otherwise fail now and then."""
    dut = Dut(a, b)
    holders = b.call(occupy, 2)
    for tos in range(CONNECTS):
        with during(f"{len(holders)} ports taken"):
            dut.check_delivery(dut.peer.connect(tos=tos))


@test(needs=["sdp", "siw", "two guests"])
def sdp_finds_a_free_one(a: Host, b: Host) -> None:
    holders, listener = a.call(occupy, 2), listen(b)
    for _ in range(CONNECTS):
        ping_pong(*join(a, listener))
    check_equal(drops(a), {}, f"drops with {len(holders)} ports taken")


@test(needs=["sdp", "siw", "two guests", "own driver id"])
def sdp_says_that_none_is_free(a: Host, b: Host) -> None:
    holders, listener = a.call(occupy, 1), listen(b)
    with fails_with(errno.EADDRNOTAVAIL):
        join(a, listener)
    wait_for(lambda: drops(a) == {"no_port": 1}, "the drop to be counted")
    for holder in holders[::2]:
        holder.close()
    ping_pong(*join(a, listener))

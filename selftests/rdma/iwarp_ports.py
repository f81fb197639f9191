# SPDX-License-Identifier: GPL-2.0
"""The TCP ports on which a host takes RDS and SDP over iWARP."""
import errno
import socket
import struct
import time

from lib import network, sdp_peer, stream_traffic, system, traffic, verbs, wire
from lib.checks import check_equal, during, fails_with, wait_for
from lib.host import Host
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.limits import ROOT, USER, socket_of
from lib.registry import test
from lib.stream import Stream
from lib.stream_traffic import join, listen, ping_pong

APART = {"ours": "ab", "needs": ["sdp", "siw", "two guests"]}
RDS_PORT, SDP_PORT = PORTS = wire.IPV4_PORT, sdp_peer.IWARP_PORT
TCP_LISTEN = "0A"
# MPAREP_TIMEOUT in siw_cm.h.
SIW_MPA_TIMEOUT_SECONDS = 5
held: list[verbs.Endpoint] = []


def tcp_listeners(host: Host, port: int) -> int:
    lines = [line.split() for table in ("tcp", "tcp6") for line in system.read(f"/proc/net/{table}").splitlines()]
    return sum(words[1].endswith(f":{port:04X}") and words[3] == TCP_LISTEN for words in lines)


def await_listeners(host: Host, port: int, count: int) -> None:
    wait_for(lambda: host.call(tcp_listeners, port) == count, f"{count} TCP listeners on {port}", 10)


def check_ports_are_kept(host: Host) -> None:
    for port in PORTS:
        for on_sdp, address in (False, host.address), (False, host.address6), (False, "127.0.0.1"), (True, "0.0.0.0"):
            with during(f"{address}:{port}, SDP: {on_sdp}"), fails_with(errno.EADDRINUSE):
                socket_of(USER, on_sdp, address, SO_REUSEADDR=1).bind((address, port))
        # Without a device librdmacm does not start.
        for address in ("0.0.0.0", "::") if network.has_device(host.device) else ():
            with during(f"rdma_cm at {address}:{port}"), fails_with(errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                verbs.Endpoint.listen(address, port)


def hold(host: Host, uid: int, port: int) -> Stream:
    return socket_of(uid, False, "::", IPV6_V6ONLY=0, SO_REUSEADDR=1).listen_on("::", port)


def hold_by_rdma_cm(host: Host, port: int) -> None:
    held.append(verbs.Endpoint.listen(host.address, port))


def release_by_rdma_cm(host: Host) -> None:
    held.pop().close()


def unload_both(host: Host) -> None:
    host.sdp_unload()
    host.unload()


def load_both(host: Host) -> None:
    host.load()
    host.sdp_load()


def check_served(a: Host, b: Host) -> None:
    """b starts each connection."""
    for address in "address", "address6":
        traffic.connect(b, a, address=address)
        ping_pong(*stream_traffic.connect(b, a, address))


@test(**APART)
def sdp_listens_only_for_its_listeners(a: Host, b: Host) -> None:
    ends = stream_traffic.connect(a, b)
    check_equal(a.call(tcp_listeners, SDP_PORT), 0, "TCP listeners of a host that only connects")
    await_listeners(b, SDP_PORT, 0)
    ping_pong(*ends)
    b.call(check_ports_are_kept)
    with fails_with(errno.ECONNREFUSED):
        a.stream().connect_to((b.address, 9))
    first, second = listen(b), listen(b, "address6")
    check_equal(b.call(tcp_listeners, SDP_PORT), 2, "TCP listeners when listen has returned")
    b.call(check_ports_are_kept)
    first.close()
    b.delete_device()
    b.add_device()
    ping_pong(*join(a, second))
    second.shutdown(socket.SHUT_RD)
    await_listeners(b, SDP_PORT, 0)


@test(ours="ab", needs=["sdp", "two guests"])
def kept_without_a_device(a: Host, b: Host) -> None:
    a.delete_device()
    a.call(check_ports_are_kept)
    a.add_device()
    check_served(a, b)


@test(**APART)
@ksft_variants([KsftNamedVariant("before_the_device", True), KsftNamedVariant("with_the_device", False)])
def taken_from_a_user(a: Host, b: Host, device_comes_later: bool) -> None:
    unload_both(a)
    holders = [a.call(hold, USER, port) for port in PORTS]
    if device_comes_later:
        a.delete_device()
    load_both(a)
    if device_comes_later:
        check_equal([holder.get("SO_ACCEPTCONN") for holder in holders], [1, 1], "listening, with no iWARP device")
        a.add_device()
    check_equal([holder.error() for holder in holders], ["ECONNABORTED"] * 2, "the holders' errors")
    a.call(check_ports_are_kept)
    check_served(a, b)


@test(**APART)
def awaited_from_root(a: Host, b: Host) -> None:
    unload_both(a)
    holders = [a.call(hold, ROOT, port) for port in PORTS]
    a.delete_device()
    load_both(a)
    listener = listen(a)
    a.add_device()
    check_equal([holder.error() for holder in holders], [None, None], "the holders' errors")
    for holder in holders:
        holder.close()
    for port in PORTS:
        await_listeners(a, port, 2)
    ping_pong(*join(b, listener))
    check_served(a, b)


@test(**APART)
def awaited_from_rdma_cm(a: Host, b: Host) -> None:
    a.sdp_unload()
    a.call(hold_by_rdma_cm, SDP_PORT)
    a.sdp_load()
    listener = listen(a)
    a.call(release_by_rdma_cm)
    await_listeners(a, SDP_PORT, 2)
    a.call(check_ports_are_kept)
    ping_pong(*join(b, listener))


def connect_and_close(host: Host, port: int, by_reset: bool) -> None:
    """As a port scanner does. The real-time priority keeps siw's worker from accepting before the close."""
    with system.real_time():
        for family, address in [(socket.AF_INET, host.address), (socket.AF_INET6, host.address6)] * 20:
            with socket.socket(family) as sock:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", by_reset, 0))
                sock.connect((address, port))


@test(ours="ab", needs=["sdp", "siw", "two guests"])
def listeners_outlive_a_port_scan(a: Host, b: Host) -> None:
    listener = listen(a)
    for port in PORTS:
        for by_reset in False, True:
            a.call(connect_and_close, port, by_reset)
    ping_pong(*join(b, listener))
    check_served(a, b)
    for port in PORTS:
        check_equal(a.call(tcp_listeners, port), 2, f"TCP listeners on {port}")
    # Nothing shows siw's timers for the connections that were reset, and the next test may delete their device.
    time.sleep(SIW_MPA_TIMEOUT_SECONDS + 2)

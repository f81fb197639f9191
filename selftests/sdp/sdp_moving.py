# SPDX-License-Identifier: GPL-2.0
"""When the bytes of a TCP connection move to RDMA, and how its stream ends."""
import errno
import socket
from socket import MSG_PEEK, MSG_WAITALL, SHUT_WR

from lib import moving, sdp
from lib.checks import check, check_equal, fails_with, rounds, wait_for
from lib.host import Host, one_for_each_kernel
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.registry import test
from lib.stream import TCP_ULP, Blocked, Stream
from lib.stream_traffic import Duplex, await_no_connections, drain, ping_pong
from lib.uapi import KIB, MIB


def total(a: Host, b: Host, counter: str) -> int:
    return sum(host.sdp_count(counter) for host in one_for_each_kernel(a, b))


def transfer(writer: Stream, reader: Stream, length: int) -> None:
    job = writer.start(Stream.write_all, *[32 * KIB] * (length // (32 * KIB)))
    reader.read_all(length)
    job.result()


@test(needs=["sdp"], tags=["sample-rxe"])
def short_connections_make_no_qp(a: Host, b: Host) -> None:
    check(0 < int(a.read(f"{sdp.SYSCTLS}/move_after_bytes")) <= MIB, "the default is out of range")
    listener = moving.listen(b)
    for _ in range(5):
        left, right = moving.join(a, listener)
        ping_pong(left, right)
        transfer(right, left, 256 * KIB)
        check_equal((left.status().why, right.status().why), ("short", "no_offer"), "the reasons")
        left.close()
        right.close()
    check_equal((a.sdp_count("stay_short"), b.sdp_count("stay_no_offer")), (5, 5), "the counters")
    counted = {name for host in (a, b) for name, value in host.sdp_counters().items() if value}
    check_equal(counted, {"stay_short", "stay_no_offer"}, "what has been counted")


@test(needs=["sdp"], tags=["sample-siw"])
def long_connection_moves(a: Host, b: Host, address: str = "address") -> None:
    """With the default settings. Only what goes by RDMA is counted as such."""
    left, right = moving.join(a, moving.listen(b, address))
    transfer(right, left, 960 * KIB)
    check_equal(left.status().why, "short", "the reason")
    transfer(right, left, 128 * KIB)
    moving.await_why(left, "none")
    moving.move(left, right)
    before = left.status().received
    check(before < 128 * KIB + 100, f"{before} bytes by RDMA before it had moved")
    transfer(right, left, 2 * MIB)
    check_equal(left.status().received - before, 2 * MIB, "bytes received by RDMA")
    ends = left.status(), right.status()
    for counter, field in ("tx_bytes", "sent"), ("rx_bytes", "received"), ("moves", "moves"):
        check_equal(total(a, b, counter), sum(getattr(end, field) for end in ends), counter)
    (line,) = (line for line in a.sdp_sockets("tcp") if line["local"].endswith(f":{left.port()}"))
    check_equal([line[key] for key in ("way", "why", "sending", "receiving")], ["rdma", "none", "rdma", "rdma"], "it")
    check(f"pid={a.pid}," in a.run(f"ss -tnp sport = :{left.port()}"), "ss does not show its process")


@test(needs=["sdp", "two guests"])
def ipv6(a: Host, b: Host) -> None:
    long_connection_moves(a, b, "address6")
    wildcard = moving.listen(b, "::")
    link_local = b.link_local, wildcard.port(), 0, a.call(index_of)
    moving.move_at_once(a, b)
    for name in (b.address, wildcard.port()), (f"::ffff:{b.address}", wildcard.port()), link_local:
        moving.move(a.tcp_stream(":" in name[0]).connect_to(name), wildcard.accept_one())


def index_of(host: Host) -> int:
    return socket.if_nametoindex(host.netdev)


def echo(sock: Stream) -> None:
    while data := sock.recv(100):
        sock.send(data)


def ask_until_moved(sock: Stream) -> int:
    for count in range(20_000):
        sock.send(b"?")
        sock.recv(1)
        if count % 50 == 0 and sock.status().receiving:
            return count
    return 0


@test(needs=["sdp"])
def small_requests_move(a: Host, b: Host) -> None:
    """The server sleeps inside TCP when the offer comes."""
    a.sdp_tune(move_after_bytes=64 * KIB)
    left, right = moving.join(a, moving.listen(b))
    server = right.start(echo)
    check(left.call(ask_until_moved) >= 100, "it has moved too early, or never")
    left.close()
    server.result()


@test(needs=["sdp"])
def one_long_write_moves(a: Host, b: Host) -> None:
    left, right = moving.join(a, moving.listen(b, SO_RCVBUF=256 * KIB), SO_SNDBUF=256 * KIB)
    left.limit_waits(0)
    writer = left.start(Stream.write_all, 8 * MIB)
    right.read_all(1536 * KIB)
    moving.await_why(right, "none")
    right.read_all(8 * MIB - 1536 * KIB)
    writer.result()
    check(right.status().received >= 4 * MIB, f"too little by RDMA: {right.status()}")


@test(needs=["sdp"])
def unread_bytes_move_with_it(a: Host, b: Host) -> None:
    """They stay in order, and in sight, on their way to SDP's buffer and back to TCP's."""
    a.sdp_tune(move_after_bytes=40_000)
    left, right = moving.join(a, moving.listen(b))
    left.write_all(50_000)
    right.read_all(7)
    wait_for(lambda: left.write(10) and right.status().receiving, "the move")
    left.write_all(30_000)
    for _ in "moved", "returned":
        wait_for(lambda: right.unread() == left.totals()[0] - 7, "FIONREAD to count it all")
        check_equal(right.read(right.unread(), MSG_PEEK | MSG_WAITALL), right.unread(), "bytes peeked at")
        a.sdp_return()
        moving.await_why(right, "operator", "peer")
    left.close()
    check_equal(right.call(drain_all), left.totals()[0], "bytes read")


def drain_all(sock: Stream) -> int:
    while sock.read(64 * KIB):
        pass
    return sock.received


@test(needs=["sdp"], tags=["sample-rxe", "sample-siw", "sample-model"])
def both_ways(a: Host, b: Host) -> None:
    left, right = moving.moved_pair(a, b, SO_SNDBUF=128 * KIB)
    traffic = Duplex(left, right)
    wait_for(lambda: min(left.status().received, right.status().received) > rounds(20) * 200 * KIB, "the traffic")
    check_equal(total(a, b, "returns"), 0, "returns")
    traffic.finish()
    await_no_connections(a, b)


@test(needs=["sdp"])
def half_closed_stream_moves_again(a: Host, b: Host) -> None:
    left, right = moving.moved_pair(a, b)
    left.write_all(100 * KIB)
    left.shutdown(SHUT_WR)
    check_equal(right.call(drain_all), 100 * KIB, "bytes before the end")
    before = left.status().received
    wait_for(lambda: transfer(right, left, 64 * KIB) or left.status().received > before + MIB, "the answer to move")
    right.close()
    check_equal(left.read(1), 0, "the end")


@test(needs=["sdp"], tags=["sample-siw"])
@ksft_variants([KsftNamedVariant("client", 0), KsftNamedVariant("server", 1)])
def close_loses_nothing(a: Host, b: Host, closer: int) -> None:
    """Neither the bytes that wait for a slow reader, nor those that the closer has read and not acknowledged."""
    ends = moving.moved_pair(a, b, SO_RCVBUF=64 * KIB, SO_SNDBUF=256 * KIB)
    writer, reader = ends[closer], ends[1 - closer]
    reader.write_all(10)
    writer.read_all(10)
    sent = writer.fill()
    writer.close()
    await_no_connections(a, b)
    check_equal(reader.call(drain_all), sent, "bytes before the end")
    check_equal(reader.error(), None, "the reader's error")


@test(needs=["sdp"])
def close_with_unread_resets(a: Host, b: Host) -> None:
    left, right = moving.moved_pair(a, b)
    left.write_all(10)
    right.await_event("IN")
    reader = left.start(drain, [1])
    right.close()
    check_equal(reader.result(), errno.ECONNRESET, "the peer's error")


def set_at_wrong_times(host: Host) -> None:
    listener = Stream(sdp=False).listen_on(host.address)
    queued = host.tcp_stream().connect_to(listener.getsockname())
    with fails_with(errno.EISCONN):
        Stream(sdp=False).connect_to(listener.getsockname()).with_ulp()
    with fails_with(errno.EEXIST):
        listener.with_ulp().with_ulp()
    accepted = listener.accept_one()
    check_equal(accepted.getsockopt(socket.IPPROTO_TCP, TCP_ULP, 4), b"", "the name")
    for sock in queued, accepted:
        with fails_with(errno.EOPNOTSUPP, errno.ENOENT):
            sock.setsockopt(socket.IPPROTO_TCP, TCP_ULP, b"mptcp")
    waiting = Blocked(accepted, "read", 1)
    queued.write_all(MIB)
    waiting.result()
    accepted.read_all(MIB - 1)
    moving.move(queued, accepted)


@test(needs=["sdp"])
def listener_gets_the_ulp_late(a: Host) -> None:
    """Even a connection that was queued by then moves."""
    a.call(set_at_wrong_times)


@test(needs=["sdp"])
def offer_waits_for_accept(a: Host, b: Host) -> None:
    moving.move_at_once(a, b)
    listener = moving.listen(b)
    left = a.tcp_stream().connect_to(listener.getsockname())
    wait_for(lambda: b.sdp_count("reject_busy") >= 2, "the offer to be made again")
    moving.move(left, listener.accept_one())

# SPDX-License-Identifier: GPL-2.0
"""max_recv_allocation holds for what has next to no payload: tiny messages, packs of them, and pongs."""
import errno
import socket

from lib import wire
from lib.checks import check, check_equal, fails_with, figures, wait_for
from lib.dut import Dut
from lib.host import Host
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.peer import Link, Peer
from lib.rds_socket import Socket
from lib.registry import test
from lib.traffic import connect, ping_pong
from lib.uapi import KIB, MIB

PEER = {"ours": "ab", "needs": ["two guests"]}
# What a connection may hold beyond the cap: 1 MiB unread, and 3 packs.
RESERVE = MIB + 3 * 256 * KIB
RECORDS_IN_A_PACK = 16 * KIB // wire.RECORD.size
Name = tuple[str, int]


def set_cap(host: Host, cap: int) -> None:
    host.tune(max_recv_allocation=cap // (4 * KIB))


def memory_held(host: Host, peer: Host) -> int:
    return int(host.debugfs_connection(peer.address)["memory"])


def send_until_congested(sock: Socket, host: Host, to: Name, data: bytes, most: int) -> int:
    sent = 0
    with fails_with(errno.ENOBUFS):
        while sent < most:
            sock.send(to, data, flags=socket.MSG_DONTWAIT)
            sent += 1
            if sent % 512 == 0:
                wait_for(lambda: host.unacknowledged() < 256, "the peer to take the messages")
    return sent


def read_all(sock: Socket, data: bytes, count: int) -> None:
    for _ in range(count):
        sock.expect(data)


@test(ours="b", tags=["sample-rxe"])
@ksft_variants([KsftNamedVariant("empty", b""), KsftNamedVariant("of_one_byte", b"x")])
def unread_messages(a: Host, b: Host, data: bytes) -> None:
    """Their port is congested, and the connection goes on for the others."""
    cap = 2 * MIB
    set_cap(b, cap)
    (left, right), others = connect(a, b), connect(a, b)
    sent = left.call(send_until_congested, a, right.name, data, 2 * cap // 256)
    ping_pong(*others)
    figures(messages=sent, held_kib=memory_held(b, a) / KIB)
    check(memory_held(b, a) <= cap, f"{memory_held(b, a)} bytes are held")
    waiting = left.start(Socket.send, right.name, b"after")
    right.call(read_all, data, sent)
    right.expect(b"after")
    waiting.result()


def connect_with_packs(dut: Dut) -> Link:
    """With credits and a whole ring, so that the peer knows how much the module would take."""
    marker = wire.marker(wire.PACK | wire.LARGE_FRAGMENTS, 14)
    return dut.peer.connect(major=4, minor=1, marker=marker, credits=22)


def send_packs(link: Link, port: int, count: int) -> int:
    """Full of empty messages, while there are credits. Returns how many messages."""
    first = link.peer.sequence
    for _ in range(count):
        link.poll()
        if link.credits < 2:
            break
        numbers = range(link.peer.sequence + 1, link.peer.sequence + 1 + RECORDS_IN_A_PACK)
        link.send_frame(b"".join(wire.record(number, Peer.PORT, port, b"") for number in numbers), flags=wire.PACKED)
        link.peer.sequence = numbers[-1]
    return link.peer.sequence - first


@test(**PEER)
def packs_of_empty_messages(a: Host, b: Host) -> None:
    """From a peer that heeds no congestion."""
    cap = 4 * MIB
    set_cap(a, cap)
    a.tune(flow_control=1)
    dut = Dut(a, b)
    queued, link = a.count("recv_queued"), connect_with_packs(dut)
    sent = link.call(send_packs, dut.port, 60)
    wait_for(lambda: a.count("recv_queued") - queued >= sent, "the messages to arrive")
    figures(messages=sent, held_kib=memory_held(a, b) / KIB)
    check(cap / 4 < memory_held(a, b) <= cap + RESERVE, f"{memory_held(a, b)} bytes are held")
    dut.check_bystanders()


def acknowledge_pongs(link: Link, count: int) -> None:
    for _ in range(count):
        header, _ = link.next_message()
        if not link.messages:
            link.send_frame(ack=header.sequence)


@test(**PEER)
def pings_without_acks(a: Host, b: Host) -> None:
    cap = 8 * MIB
    set_cap(a, cap)
    a.tune(flow_control=1)
    dut = Dut(a, b)
    earlier, link = a.count("send_pong"), connect_with_packs(dut)
    pings = link.call(send_packs, 0, 4)
    dut.check_delivery(link, 100)
    pongs = a.count("send_pong") - earlier
    figures(pings=pings, pongs=pongs)
    check(64 <= pongs <= cap / 8 / 512, f"{pongs} pongs are queued")
    check_equal(a.count("ib_rx_pings_discarded"), pings - pongs, "pings discarded")
    dut.check_bystanders()
    held = memory_held(a, b)
    link.call(acknowledge_pongs, pongs)
    wait_for(lambda: memory_held(a, b) <= held - pongs * 512, "the pongs to be given back")
    link.send_message(0, b"")
    check_equal(link.next_message()[0].sport, 0, "the port of the answer to one more ping")

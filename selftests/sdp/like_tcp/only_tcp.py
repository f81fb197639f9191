# SPDX-License-Identifier: GPL-2.0
"""What TCP has and an SDP socket lacks. A TCP socket whose bytes have moved has it all the same."""
import ctypes
import fcntl
import os
import select
import signal
import socket
import struct
import time
from socket import IPPROTO_TCP, MSG_DONTWAIT, MSG_ERRQUEUE, MSG_MORE, MSG_PEEK, SHUT_WR, SOL_SOCKET

from lib.checks import wait_for
from lib.differential import Trial, outcome
from lib.stream import Blocked, Stream
from lib.uapi import KIB, MIB

from .common import SMALL_BUFFERS, fill_for_good, handling, sockaddr

SIOCOUTQNSD = 0x894b
F_SETOWN_EX, F_OWNER_TID = 15, 0
SO_TIMESTAMPNS, SO_TIMESTAMPING, SO_PEEK_OFF, SO_ZEROCOPY = 35, 37, 42, 60
TCP_REPAIR, TCP_ZEROCOPY_RECEIVE, TCP_INQ = 19, 35, 36
MSG_ZEROCOPY = 0x400_0000
# SOF_TIMESTAMPING_: SOFTWARE, OPT_ID, TX_ACK and OPT_TSONLY.
STAMP_ACKS = 1 << 4 | 1 << 7 | 1 << 9 | 1 << 11
# Of tcpi_bytes_acked, which tcpi_bytes_received follows.
BYTES_ACKED_OFFSET = 120


def with_unread(t: Trial) -> tuple[Stream, Stream]:
    left, right = t.pair()
    left.write(10_000)
    right.write(3)
    t.settle(left, right)
    t.see(right.read, 100)
    return left, right


def goes_on(t: Trial, left: Stream, right: Stream) -> None:
    t.settle(left, right)
    for one, other in (left, right), (right, left):
        one.write(20_000)
        t.see(other.read_all, one.sent - other.received)


def notice(sock: Stream) -> tuple[int, ...]:
    """The origin, the info and the data of the next extended error."""
    sock.await_event("ERR")
    (error,) = (data for level, _, data in sock.recvmsg(0, 1000, MSG_ERRQUEUE)[1] if level != SOL_SOCKET)
    return struct.unpack_from("4xB3xII", error)


def every_option(t: Trial) -> None:
    """Whatever a number means, setting and reading it has TCP's result, and the stream goes on."""
    # Those that end or rewrite the connection, or have it ignore its peer; and SO_RCVLOWAT, which `data` has.
    harmful = {SOL_SOCKET: {18, 25, 62}, IPPROTO_TCP: {TCP_REPAIR, TCP_ZEROCOPY_RECEIVE}, socket.IPPROTO_IP: set()}
    # Those whose value is this socket's own, or changes by itself.
    unsteady = {SOL_SOCKET: {7, 8, 28, 49, 55, 57}, IPPROTO_TCP: {2, 10, 11, 12, 24, 26}, socket.IPPROTO_IP: {52}}
    for level, count in (SOL_SOCKET, 90), (IPPROTO_TCP, 50), (socket.IPPROTO_IP, 55):
        for first in range(0, count, 10):
            left, right = with_unread(t)
            for name in sorted(set(range(first, first + 10)) - harmful[level]):
                t.context = f"level {level}, name {name}"
                if name not in unsteady[level]:
                    t.see(right.getsockopt, level, name, 16)
                old = outcome(right.getsockopt, level, name)
                t.see(right.setsockopt, level, name, 1)
                if isinstance(old, int):
                    t.see(right.setsockopt, level, name, old)
            t.see(right.read_all, left.sent - right.received)
            left.write(100)
            t.see(right.read_all, 100)
            right.abort()


def peek_offset(t: Trial) -> None:
    left, right = with_unread(t)
    t.see(right.setsockopt, SOL_SOCKET, SO_PEEK_OFF, 5)
    for flags in MSG_PEEK, MSG_PEEK:
        t.note((len(right.recv(4000, flags)), right.getsockopt(SOL_SOCKET, SO_PEEK_OFF)))
    t.see(right.setsockopt, SOL_SOCKET, SO_PEEK_OFF, -1)
    goes_on(t, left, right)


def repair(t: Trial) -> None:
    """A checkpoint finds the unread bytes in TCP's own queue."""
    left, right = with_unread(t)
    t.see(right.setsockopt, IPPROTO_TCP, TCP_REPAIR, 1)
    t.see(right.setsockopt, IPPROTO_TCP, TCP_REPAIR + 1, 1)
    t.see(right.read, MIB, MSG_PEEK | MSG_DONTWAIT)
    t.see(right.setsockopt, IPPROTO_TCP, TCP_REPAIR, 0)
    goes_on(t, left, right)


def notices(t: Trial) -> None:
    left, right = with_unread(t)
    t.see(left.setsockopt, SOL_SOCKET, SO_ZEROCOPY, 1)
    t.see(left.write, 50_000, MSG_ZEROCOPY)
    right.read_all(left.sent - right.received)
    t.see(notice, left)
    goes_on(t, left, right)
    left, right = with_unread(t)
    t.see(left.setsockopt, SOL_SOCKET, SO_TIMESTAMPING, STAMP_ACKS)
    left.write(100)
    t.see(lambda: notice(left)[:2])
    right.read_all(left.sent - right.received)
    t.see(right.setsockopt, SOL_SOCKET, SO_TIMESTAMPNS, 1)

    def is_stamped() -> bool:
        """The kernel begins to stamp packets a little later."""
        left.send(b"x")
        return [kind for _, kind, _ in right.recvmsg(1, 100)[1]] == [SO_TIMESTAMPNS]
    t.see(wait_for, is_stamped, "a time stamp")


def unread_hint(t: Trial) -> None:
    left, right = t.pair()
    right.setsockopt(IPPROTO_TCP, TCP_INQ, 1)
    left.send(b"0123456789")
    t.settle(right)
    t.see(right.recvmsg, 4, 100)
    reader = Blocked(right, "recvmsg", 9, 100, socket.MSG_WAITALL)
    left.send(b"abcde")
    t.see(reader.result)
    left.shutdown(SHUT_WR)
    t.settle(right)
    for _ in range(2):
        t.see(right.recvmsg, 4, 100)


def byte_counts(t: Trial) -> None:
    def counts(sock: Stream) -> tuple[int, ...]:
        return struct.unpack_from("QQ", sock.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 256), BYTES_ACKED_OFFSET)

    left, right = t.pair()
    # Whatever has been sent to move the connection is acknowledged with these.
    goes_on(t, left, right)
    base = wait_for(lambda: counts(left)[0] == counts(right)[1] + 1 and counts(right)[1], "the counts to agree")
    for _ in range(3):
        t.see(left.write, 30_000)
        t.see(right.read_all, 30_000)
    t.see(wait_for, lambda: (counts(left)[0], counts(right)[1]) == (base + 90_001, base + 90_000), "the counts")


def corks(t: Trial) -> None:
    if t.stirs:
        # A move or a return sends what is held back.
        return t.note(None)
    left, right = t.pair()
    for t.context in "cork", "more", "ceiling":
        left.set(TCP_CORK=t.context != "more")
        start = time.monotonic()
        left.write(10, MSG_MORE if t.context == "more" else 0)
        if t.context == "ceiling":
            right.await_event("IN")
            t.note(time.monotonic() - start > 0.15)
        else:
            is_early = select.select([right], [], [], 0.03)[0] and time.monotonic() - start < 0.15
            t.note(bool(is_early))
            left.set(TCP_CORK=0).write(0 if t.context == "cork" else 1)
        t.see(right.read_all, left.sent - right.received)
    return None


def unsent_limit(t: Trial) -> None:
    left, right = t.pair(SO_RCVBUF=32 * KIB, SO_SNDBUF=2 * MIB, TCP_NOTSENT_LOWAT=16 * KIB)
    while select.select([], [left], [], 0.3)[1]:
        left.fill(4 * KIB)
    t.note(0 < left.ask(SIOCOUTQNSD) < 256 * KIB)
    t.see(right.read_all, left.sent)
    t.settle(left)
    t.see(left.ask, SIOCOUTQNSD)


def user_timeout(t: Trial) -> None:
    left, right = t.pair(**SMALL_BUFFERS)
    fill_for_good(left, right)
    left.set(TCP_USER_TIMEOUT=800)
    left.await_event("ERR")
    t.see(left.write, 1)


def dissolving(t: Trial) -> None:
    left, right = with_unread(t)
    reader = Blocked(left, "read", 10, socket.MSG_WAITALL)
    t.see(left.raw, "connect", sockaddr(socket.AF_UNSPEC, "0.0.0.0", 0), 16)
    t.see(reader.result)
    t.settle(left, right)
    t.see(right.read, MIB)
    t.see(right.read, 1)
    left.error()
    listener = t.listener()
    left.sent = left.received = 0
    again = left.connect_to(listener.getsockname()), t.keep(listener.accept_one())
    t.prepare(*again)
    goes_on(t, *again)


def discarding(t: Trial) -> None:
    """Each part of such a read may come another way."""
    left, right = t.pair()
    reader = Blocked(right, "raw", "recv", None, 100, socket.MSG_TRUNC | socket.MSG_WAITALL)
    left.send(bytes(60))
    t.settle(left)
    left.send(bytes(40) + b"rest!", socket.MSG_OOB)
    t.see(reader.result)
    t.see(right.recv, 100)


def urgent_signal_ends_a_read(t: Trial) -> None:
    left, right = t.pair()
    with handling(signal.SIGURG):
        reader = Blocked(right, "raw", "recv", ctypes.create_string_buffer(10), 10, 0)
        fcntl.fcntl(right, F_SETOWN_EX, struct.pack("ii", F_OWNER_TID, reader.thread.native_id))
        left.send(b"!", socket.MSG_OOB)
        t.see(reader.result)


def splice_waits(t: Trial) -> None:
    left, right = t.pair()
    out, into = os.pipe()
    call = Blocked(right, os.splice, right.fileno(), into, 100)
    left.send(b"late")
    t.see(call.result)
    t.see(os.read, out, 100)
    t.see(os.splice, right.blocking(False).fileno(), into, 100)
    left.close()
    t.see(os.splice, right.blocking(True).fileno(), into, 100)
    os.close(out)
    os.close(into)


SCRIPTS = [every_option, peek_offset, repair, notices, unread_hint, byte_counts, corks, unsent_limit, user_timeout,
           dissolving, discarding, urgent_signal_ends_a_read, splice_waits]

# SPDX-License-Identifier: GPL-2.0
"""What several scripts use."""
import contextlib
import ctypes
import signal
import socket
import struct
from collections.abc import Iterator
from socket import MSG_DONTWAIT, MSG_OOB

from lib.checks import PATIENCE, wait_for
from lib.differential import Trial, outcome
from lib.stream import TCP_CLOSE, Stream
from lib.uapi import KIB

SMALL_BUFFERS = {"SO_SNDBUF": 32 * KIB, "SO_RCVBUF": 32 * KIB}
BAD_POINTER = ctypes.c_void_p(8)


def sockaddr(family: int, address: str, port: int) -> bytes:
    return struct.pack("H", family) + struct.pack("!H4s8x", port, socket.inet_aton(address))


def try_everything(t: Trial, sock: Stream) -> None:
    """Each call that does not change the state of a connection."""
    t.settle(sock)
    t.see(lambda: sock.getpeername()[0])
    t.see(sock.get, "SO_ACCEPTCONN")
    if sock.state() != TCP_CLOSE:
        t.see(sock.unsent)
    t.see(sock.recv, 0)
    t.see(sock.recv, 10, MSG_DONTWAIT)
    t.see(sock.recv, 10, MSG_DONTWAIT | MSG_OOB)
    t.see(sock.recv, 10, MSG_DONTWAIT | socket.MSG_ERRQUEUE)
    t.see(sock.send, b"", MSG_DONTWAIT)
    t.see(sock.blocking(False).accept_one)
    t.see(sock.blocking(True).error)
    t.see(sock.shutdown, 7)
    t.see(sock.ask, 0x54ff)


def fill_for_good(left: Stream, right: Stream) -> None:
    """Until the send buffer is full, and the peer has too little room to empty it."""
    left.set(SO_SNDBUF=100 * KIB).limit_waits(0.1)
    wait_for(lambda: left.fill(8 * KIB) and right.unread() and outcome(left.write, 8 * KIB) == "EAGAIN", "no room")
    left.limit_waits(PATIENCE)


@contextlib.contextmanager
def handling(number: int, restart: bool = False) -> Iterator[None]:
    previous = signal.signal(number, lambda *_: None)
    signal.siginterrupt(number, not restart)
    try:
        yield
    finally:
        signal.signal(number, previous)

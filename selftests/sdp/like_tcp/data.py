# SPDX-License-Identifier: GPL-2.0
"""Reading, writing and waiting for either."""
import ctypes
import fcntl
import functools
import os
import select
import signal
import tempfile
import time
from socket import MSG_DONTWAIT, MSG_OOB, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, SHUT_WR
from typing import Any

from lib.checks import PATIENCE, wait_for
from lib.differential import Trial
from lib.stream import EVENTS, Blocked, event_names, stream_bytes
from lib.uapi import KIB, MIB

from .common import BAD_POINTER, SMALL_BUFFERS, fill_for_good, handling


def reading_and_writing(t: Trial) -> None:
    left, right = t.pair()
    t.see(left.sendmsg, [b"one", b"", b"two" * 3000, b"three"])
    t.see(os.writev, left.fileno(), [b"four", b"five"])
    t.settle(left, right)
    t.see(right.recv, 5, MSG_PEEK)
    t.see(right.recv, 9016, MSG_PEEK | MSG_WAITALL)
    t.see(right.raw, "recv", BAD_POINTER, 10, 0)
    t.see(left.raw, "send", BAD_POINTER, 10, 0)
    pieces = [bytearray(size) for size in (1, 0, 5000, 7)]
    t.note((right.recvmsg_into(pieces), pieces))
    t.see(right.raw, "recv", None, 1000, MSG_TRUNC)
    t.settle(right)
    t.see(right.recv, MIB, MSG_WAITALL | MSG_DONTWAIT)
    t.see(right.recv, 1, MSG_DONTWAIT)
    t.see(os.read, right.fileno(), 0)
    t.see(os.lseek, right.fileno(), 0, os.SEEK_SET)
    for t.context, flags, lowest in ("all", MSG_WAITALL, 1), ("low", 0, 300), ("peek", MSG_WAITALL | MSG_PEEK, 1):
        call = Blocked(right.set(SO_RCVLOWAT=lowest), "read", 300, flags)
        left.write(100)
        call.await_sleep()
        left.write(200)
        t.see(call.result)
        t.settle(right)
    t.context = ""
    t.see(right.set(SO_RCVLOWAT=300).read, 1000)
    left.write(299)
    t.settle(right)
    t.see(right.read, 1000, MSG_DONTWAIT)
    left.write(10)
    left.shutdown(SHUT_WR)
    t.settle(right)
    for t.context in "the last bytes", "the end":
        for flags in MSG_PEEK, MSG_PEEK, MSG_WAITALL:
            t.see(right.read, 1000, flags)


def files_and_pipes(t: Trial) -> None:
    left, right = t.pair()
    with tempfile.TemporaryFile() as file:
        file.write(stream_bytes(left.send_seed, 0, 300 * KIB))
        file.flush()
        reader = Blocked(right, "read_all", 300 * KIB)
        for offset, count in (0, 1), (1, 5000), (5001, MIB), (MIB, 1):
            t.see(os.sendfile, left.fileno(), file.fileno(), offset, count)
        t.see(reader.result)
    out, into = os.pipe()
    os.write(into, b"through a pipe")
    t.see(os.splice, out, left.fileno(), 100)
    t.settle(right)
    if t.see(os.splice, right.fileno(), into, 100) == 14:
        t.see(os.read, out, 100)
    os.close(out)
    os.close(into)


def full_buffers(t: Trial) -> None:
    left, right = t.pair(**SMALL_BUFFERS)
    t.note(0 < left.write(4 * MIB, MSG_DONTWAIT) < MIB)
    fill_for_good(left, right)
    t.note((left.sent < MIB, left.unsent() > 0, right.unread() > 0))
    writer = Blocked(left, "write", MIB)
    t.see(right.read_all, left.sent + MIB)
    t.see(writer.result)
    t.settle(left, right)
    left.limit_waits(0.1)
    start = time.monotonic()
    t.note((0 < left.write(2 * MIB) < MIB, time.monotonic() - start > 0.09))
    right.read_all(left.sent - right.received)
    for end in right, t.listener():
        end.limit_waits(0.1)
        start = time.monotonic()
        t.see(end.accept_one if end.get("SO_ACCEPTCONN") else functools.partial(end.read, 1))
        t.note(time.monotonic() - start > 0.09)
    left.write(10)
    t.settle(right)
    t.see(right.read, 20, MSG_WAITALL)


def urgent_data(t: Trial) -> None:
    for inline in 0, 1:
        t.context = f"SO_OOBINLINE {inline}"
        left, right = t.pair(SO_OOBINLINE=inline)
        fcntl.fcntl(right, fcntl.F_SETOWN, os.getpid())
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
        left.send(b"before")
        t.see(left.send, b"ab!", MSG_OOB)
        t.note(signal.sigtimedwait([signal.SIGURG], PATIENCE) is not None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGURG])
        left.send(b"after")
        for flags in MSG_OOB | MSG_PEEK, MSG_PEEK, MSG_WAITALL, MSG_OOB, MSG_OOB, 0, MSG_OOB:
            t.settle(right)
            t.see(right.recvmsg, 100, 0, flags)
        for data in b"1", b"xy2", b"3":
            left.send(data, MSG_OOB)
            t.settle(right)
        for flags in MSG_OOB, 0, 0, 0:
            t.see(right.recv, 100, flags | MSG_DONTWAIT)
            t.settle(right)
        t.see(left.send, b"", MSG_OOB)
        t.settle(right)


def edges(t: Trial) -> None:
    """Each change is reported, and nothing is while nothing changes."""
    listener = t.listener(TCP_NODELAY=1, **SMALL_BUFFERS)
    with select.epoll() as poller:
        def edge(wanted: str) -> None:
            """A spurious edge does no harm, so this asks only that the wanted one comes and that edges then stop."""
            def came() -> str:
                names = event_names(sum(mask for _, mask in poller.poll(0.5)))
                return names if wanted in names.split() else ""
            t.note(wait_for(came, f"an edge with {wanted}"))
            wait_for(lambda: not poller.poll(0), "edges to stop")
        poller.register(listener, select.EPOLLIN | select.EPOLLET)
        for _ in range(2):
            left = t.socket(TCP_NODELAY=1, **SMALL_BUFFERS).connect_to(listener.getsockname())
            edge("IN")
        poller.unregister(listener)
        right = [t.keep(listener.accept_one()) for _ in range(2)][1]
        poller.register(right, sum(EVENTS.values()) | select.EPOLLET)
        edge("OUT")
        for _ in range(3):
            left.write(10)
            edge("IN")
        right.read_all(30)
        poller.modify(right, select.EPOLLOUT | select.EPOLLET)
        for _ in range(5):
            edge("OUT")
            left.read_all(right.fill() - left.received)
        poller.modify(right, sum(EVENTS.values()) | select.EPOLLET)
        t.settle(left, right)
        edge("OUT")
        left.send(b"!", MSG_OOB)
        edge("PRI")
        left.shutdown(SHUT_WR)
        edge("RDHUP")
        left.abort()
        edge("HUP")


def signals(t: Trial) -> None:
    (left, right), listener, room = t.pair(**SMALL_BUFFERS), t.listener(), ctypes.create_string_buffer(100)

    def interrupted(*call: Any) -> Blocked:
        blocked = Blocked(*call)
        blocked.signal(signal.SIGUSR1)
        return blocked
    for restart, limit in (False, 0), (True, PATIENCE), (True, 0):
        t.context = f"SA_RESTART {restart}, time-out {limit}"
        for sock in right, listener:
            sock.limit_waits(limit)
        with handling(signal.SIGUSR1, restart):
            calls = interrupted(right, "raw", "recv", room, 100, 0), interrupted(listener, "raw", "accept", None, None)
            if restart and not limit:
                left.send(b"x")
                t.socket().connect_to(listener.getsockname())
                os.close(calls[1].result())
            t.see(calls[0].result)
            t.see(lambda: calls[1].result() > 0)
    t.context = ""
    with handling(signal.SIGUSR1, restart=True):
        left.send(b"part")
        t.settle(right)
        t.see(interrupted(right, "raw", "recv", room, 100, MSG_WAITALL).result)
        left.set(SO_SNDBUF=32 * KIB).limit_waits(0)
        call = Blocked(left, "write_once", 200 * KIB)
        right.await_event("IN")
        call.signal(signal.SIGUSR1)
        t.note(0 < call.result() < 200 * KIB)
    left.shutdown(SHUT_WR)
    right.read_all(left.sent)
    t.see(right.read, 1)


def signal_driven(t: Trial) -> None:
    left, right = t.pair()
    with handling(signal.SIGIO):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
        fcntl.fcntl(right, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(right, fcntl.F_SETFL, os.O_ASYNC)
        left.write(1)
        t.note(signal.sigtimedwait([signal.SIGIO], PATIENCE) is not None)
        right.close()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGIO])


SCRIPTS = [reading_and_writing, files_and_pipes, full_buffers, urgent_data, edges, signals, signal_driven]

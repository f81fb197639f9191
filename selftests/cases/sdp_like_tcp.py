# SPDX-License-Identifier: GPL-2.0
"""The same calls on TCP and on SDP. An `sdp=` marks a difference that docs/sdp.md lists."""
import contextlib
import ctypes
import fcntl
import functools
import os
import random
import select
import signal
import socket
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from socket import MSG_DONTWAIT, MSG_NOSIGNAL, MSG_OOB, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, SHUT_RD, SHUT_RDWR, SHUT_WR
from typing import Any

from harness.checks import PATIENCE, figures, rounds, wait_for
from harness.differential import SAME, Trial, compare, outcome
from harness.host import Host
from harness.registry import test
from harness.sdp import sockets
from harness.stream import EVENTS, TCP_CLOSE, Blocked, Stream, event_names, stream_bytes
from harness.uapi import KIB, MIB

SMALL_BUFFERS = {"SO_SNDBUF": 32 * KIB, "SO_RCVBUF": 32 * KIB}
NOBODY = 65534
SO_PEEK_OFF, SO_ZEROCOPY = 42, 60
BAD_POINTER = ctypes.c_void_p(8)
UNSPECIFIED = bytes(16)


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
    t.see(sock.blocking(False).take)
    t.see(sock.blocking(True).error)
    t.see(sock.shutdown, 7)
    t.see(sock.ask, 0x54ff)


def each_state(t: Trial) -> None:
    sock = t.socket()
    t.see(sock.getsockname)
    try_everything(t, sock)
    t.see(sock.send, b"x")
    t.see(t.socket().shutdown, SHUT_RDWR)
    sock.bind((t.address, 0))
    try_everything(t, sock)
    t.see(sock.bind, (t.address, 0))
    sock.listen(4)
    try_everything(t, sock)
    t.see(sock.send, b"x")
    t.see(sock.listen, 8)
    t.see(sock.connect, sock.getsockname())
    client, server = t.join(sock)
    for end in client, server:
        try_everything(t, end)
        t.see(end.listen, 1)
        t.see(end.bind, (t.address, 0))
        t.see(end.connect, sock.getsockname())
    t.note((client.getsockname() == server.getpeername(), client.getpeername() == server.getsockname()))
    t.see(client.sendto, b"the address is ignored", (t.address, 9))
    t.see(server.recvfrom, 22, MSG_WAITALL)
    for end in client, server:
        end.shutdown(SHUT_WR)
        t.settle(client, server)
    for end in client, server:
        try_everything(t, end)
        t.see(end.shutdown, SHUT_RDWR)


def bad_addresses(t: Trial) -> None:
    good = sockaddr(socket.AF_INET, t.address, 9)
    for call in "bind", "connect":
        t.context = call
        for length in 0, 1, 8, 15, 129:
            t.see(t.socket().raw, call, good.ljust(129), length)
        t.see(t.socket().raw, call, sockaddr(socket.AF_UNIX, t.address, 9), 16)
        t.see(t.socket().raw, call, BAD_POINTER, 16)
        t.see(t.socket(ipv6=True, IPV6_V6ONLY=0).raw, call, struct.pack("H26x", socket.AF_INET6), 23)
    t.context = ""
    t.see(t.socket().bind, ("192.0.2.99", 0))
    t.see(t.socket(ipv6=True).bind, ("2001:db8::99", 0))
    t.see(t.socket(ipv6=True).bind, ("fe80::1", 0))
    t.see(t.socket(ipv6=True, IPV6_V6ONLY=1).bind, (f"::ffff:{t.address}", 0))
    t.see(t.socket(ipv6=True, IPV6_V6ONLY=1).connect, (f"::ffff:{t.address}", 9))
    t.see(t.socket().connect, ("224.0.0.1", 9))
    t.see(t.socket().connect, (t.address, 0))
    for address in "127.0.0.1", "::1":
        listener = t.socket(":" in address).serve(address)
        t.see(t.socket(":" in address).connect, listener.getsockname(), sdp="ENETUNREACH")


def port_conflicts(t: Trial) -> None:
    """Every pair of kinds of bind, with and without SO_REUSEADDR and a listener."""
    kinds = [("0.0.0.0", {}), (t.address, {}), ("127.0.0.1", {}), ("::", {"IPV6_V6ONLY": 0}),
             ("::", {"IPV6_V6ONLY": 1}), (t.address6, {}), (f"::ffff:{t.address}", {"IPV6_V6ONLY": 0})]
    # Below the ephemeral ports, which other connections may have.
    port = 20000
    for first, first_options in kinds:
        for reuse, listens in ((0, 0), False), ((1, 0), False), ((1, 1), False), ((1, 1), True):
            with t.socket(":" in first, SO_REUSEADDR=reuse[0], **first_options) as holder:
                holder.bind((first, port))
                if listens:
                    holder.listen()
                for second, options in kinds:
                    t.context = f"{first} {first_options} then {second} {options}, reuse {reuse}, listening {listens}"
                    with t.socket(":" in second, SO_REUSEADDR=reuse[1], **options) as rival:
                        t.see(rival.bind, (second, port))
    t.context = ""
    twins = t.socket(SO_REUSEADDR=1), t.socket(SO_REUSEADDR=1)
    for twin in twins:
        twin.bind((t.address, port))
    for twin in twins:
        t.see(twin.listen)


def ports_of_connections(t: Trial) -> None:
    with open("/proc/sys/net/ipv4/ip_local_port_range") as file:
        lowest, highest = map(int, file.read().split())
    unbound = t.socket()
    unbound.listen()
    t.note((unbound.getsockname()[0], lowest <= unbound.port() <= highest))
    client, _ = t.join(unbound, (t.address, unbound.port()))
    t.note((client.getsockname()[0], lowest <= client.port() <= highest))
    t.see(t.socket().bind, client.getsockname())
    for reuse in 0, 1:
        with t.listener(SO_REUSEADDR=reuse) as listener:
            name = listener.getsockname()
            t.join(listener)
        t.see(t.socket(SO_REUSEADDR=reuse).serve, *name, sdp=SAME if reuse else "a socket")
    bound = t.socket()
    bound.bind(("0.0.0.0", 0))
    port = bound.port()
    bound.dial((t.address, unbound.port()))
    t.note((bound.getsockname() == (t.address, port), t.keep(unbound.take()).getpeername() == (t.address, port)))
    os.seteuid(NOBODY)
    try:
        for port in 80, 1023, 1024:
            t.see(t.socket().bind, (t.address, port))
        t.see(t.pair()[0].write, 1)
    finally:
        os.seteuid(0)
    t.see(t.socket().bind, (t.address, 80))


def families(t: Trial) -> None:
    targets = t.address, t.address6, f"::ffff:{t.address}"
    for address, options in [("0.0.0.0", {}), ("::", {"IPV6_V6ONLY": 0}), ("::", {}), ("::", {"IPV6_V6ONLY": 1}),
                             *((target, {}) for target in targets), ("127.0.0.1", {})]:
        listener = t.socket(":" in address, **options).serve(address)
        for target in targets:
            t.context = f"{target} to {address} {options}"
            with t.socket(":" in target) as client:
                if t.see(client.dial, (target, listener.port())) == "a socket":
                    with listener.take() as server:
                        t.note([name()[0] for end in (client, server) for name in (end.getsockname, end.getpeername)])
                        client.write(100)
                        t.see(server.read, 100, MSG_WAITALL)
        t.see(listener.close)
    t.context = ""
    t.see(t.socket(ipv6=True).serve("::").set, IPV6_V6ONLY=1)


def options(t: Trial) -> None:
    values = {"SO_REUSEADDR": [1], "SO_KEEPALIVE": [1], "SO_OOBINLINE": [1], "SO_RCVLOWAT": [0, 100],
              "SO_SNDBUF": [0, 50000], "SO_RCVBUF": [0, 50000], "TCP_NODELAY": [0, 5], "TCP_CORK": [1, 0],
              "TCP_KEEPIDLE": [0, 32768, 30], "TCP_KEEPINTVL": [0, 32768, 5], "TCP_KEEPCNT": [0, 128, 3],
              "IP_TOS": [-1, 0x13, 0x20]}
    listener = t.socket()
    for name, tried in values.items():
        t.context = name
        if not name.endswith("BUF"):
            t.see(listener.get, name)
        for value in tried:
            t.see(listener.set, **{name: value})
            t.see(listener.get, name)
    _, server = t.join(listener.serve(t.address))
    for t.context in values:
        t.see(server.get, t.context)
    t.context = ""
    six = t.socket(ipv6=True, IPV6_V6ONLY=0)
    for value in -2, 256, -1, 0x20:
        t.see(six.set, IPV6_TCLASS=value)
        t.see(six.get, "IPV6_TCLASS")
    t.see(server.get, "SO_TYPE")
    t.see(server.setsockopt, socket.IPPROTO_TCP, socket.TCP_NODELAY, b"\1")
    t.see(server.getsockopt, socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    t.see(server.raw, "setsockopt", socket.IPPROTO_TCP, socket.TCP_NODELAY, BAD_POINTER, 4)
    t.see(server.setsockopt, socket.IPPROTO_TCP, 999, 1)
    t.see(server.getsockopt, socket.IPPROTO_TCP, 999)
    t.see(server.setsockopt, 999, 1, 1)
    t.note(server.get("TCP_MAXSEG") > 500)
    t.see(server.set, TCP_QUICKACK=1, sdp="ENOPROTOOPT")
    t.see(server.set, IP_TTL=9, sdp="ENOPROTOOPT")
    t.see(server.get, "SO_DOMAIN", sdp=27)
    for option in socket.SO_REUSEPORT, SO_ZEROCOPY, SO_PEEK_OFF:
        t.see(t.socket().setsockopt, socket.SOL_SOCKET, option, 1, sdp="ENOTSUP")


def connecting(t: Trial) -> None:
    listener, nowhere = t.listener(), t.unused_name()
    name = listener.getsockname()
    sock = t.socket()
    t.see(sock.connect, nowhere)
    try_everything(t, sock)
    t.see(sock.dial, name)
    t.settle(listener, sock)
    t.keep(listener.take())
    t.settle(listener)
    sock = t.socket().blocking(False)
    t.see(sock.connect, name)
    sock.await_event("OUT")
    t.settle(sock, listener)
    t.see(sock.error)
    t.see(sock.connect, name)
    t.see(sock.connect, name)
    t.see(os.get_blocking, t.keep(listener.blocking(False).take()).fileno())
    for t.context, learn in {"SO_ERROR": Stream.error, "connect": lambda sock: sock.connect(nowhere),
                             "read": lambda sock: sock.read(1), "write": lambda sock: sock.write(1)}.items():
        sock = t.socket().blocking(False)
        t.see(sock.connect, nowhere)
        sock.await_event("OUT")
        t.settle(sock)
        t.see(learn, sock)
        t.settle(sock)
        t.see(sock.error)
        t.see(sock.connect, name)
    t.context = "dissolving"
    t.see(t.pair()[0].raw, "connect", UNSPECIFIED, 16, sdp="EAFNOSUPPORT")


def accepting(t: Trial) -> None:
    listener = t.listener()
    name = listener.getsockname()
    waiting = Blocked(listener, "take")
    t.socket().dial(name)
    t.see(lambda: t.keep(waiting.result()))
    for t.context, end in {"close": Stream.close, "abort": Stream.abort}.items():
        client = t.socket().dial(name)
        listener.await_event("IN")
        client.write(100)
        # An abort discards what has not arrived, and SDP's SIOCOUTQ does not show arrival.
        wait_for(lambda: any(line.get("recv_queue") == "100" for line in sockets()) if t.on_sdp
                 else client.unsent() == 0, "the bytes to arrive")
        end(client)
        server = t.keep(listener.take())
        t.settle(server)
        for _ in range(3):
            t.see(server.read, 1000)
    t.context = ""
    client = t.socket().dial(name)
    t.settle(listener)
    listener.close()
    t.settle(client)
    t.see(client.read, 1)
    t.see(t.socket().connect, name)
    listener = t.socket().serve(t.address, 20001)
    waiting = Blocked(listener, "take")
    t.see(listener.shutdown, SHUT_WR)
    t.see(listener.shutdown, SHUT_RD)
    t.see(waiting.result)
    t.settle(listener)
    t.see(t.socket().connect, (t.address, 20001))
    t.see(listener.listen)
    t.see(t.join(listener)[0].write, 1)


def full_backlog(t: Trial) -> None:
    """A connect beyond it waits, and succeeds when there is room."""
    listener = t.listener(backlog=1)
    name = listener.getsockname()
    for _ in range(2):
        t.socket().dial(name)
    t.settle(listener)
    late, given_up = t.socket(), t.socket()
    late.limit_waits(0.3)
    t.see(late.connect, name)
    t.see(late.blocking(False).connect, name)
    t.note((late.events(), late.state()))
    t.see(late.write, 1)
    t.see(late.read, 1)
    t.see(late.getpeername)
    with handling(signal.SIGUSR1):
        raw_name = sockaddr(socket.AF_INET, *name)
        call = Blocked(given_up, "raw", "connect", raw_name, 16)
        call.signal(signal.SIGUSR1)
        t.see(call.result)
    t.see(given_up.shutdown, SHUT_RDWR)
    given_up.close()
    for _ in range(2):
        t.keep(listener.take())
    late.await_event("OUT")
    t.see(late.error)
    t.note(t.keep(listener.take()).getpeername() == late.getsockname())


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
    t.see(right.read, 1000, MSG_WAITALL)
    t.see(right.read, 1000, MSG_WAITALL)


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


def fill_for_good(left: Stream, right: Stream) -> None:
    """Until the send buffer is full, and the peer has too little room to empty it."""
    left.set(SO_SNDBUF=100 * KIB).limit_waits(0.1)
    wait_for(lambda: left.fill(8 * KIB) and right.unread() and outcome(left.write, 8 * KIB) == "EAGAIN", "no room")
    left.limit_waits(PATIENCE)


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
        t.see(end.take if end.get("SO_ACCEPTCONN") else functools.partial(end.read, 1))
        t.note(time.monotonic() - start > 0.09)
    left.write(10)
    t.settle(right)
    t.see(right.read, 20, MSG_WAITALL)


@contextlib.contextmanager
def handling(number: int, restart: bool = False) -> Iterator[None]:
    previous = signal.signal(number, lambda *_: None)
    signal.siginterrupt(number, not restart)
    try:
        yield
    finally:
        signal.signal(number, previous)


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
                t.socket().dial(listener.getsockname())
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


def raises(number: int, function: Callable[..., Any], *args: Any) -> tuple[Any, bool]:
    """The outcome of a call, and whether it sent this thread the signal."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    result = outcome(function, *args), signal.sigtimedwait([number], 0) is not None
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    return result


def half_close(t: Trial) -> None:
    left, right = t.pair()
    left.write(5000)
    reader = Blocked(right, "read", 6000, MSG_WAITALL)
    left.shutdown(SHUT_WR)
    t.see(reader.result)
    t.settle(left, right)
    t.see(raises, signal.SIGPIPE, left.write, 1)
    t.see(raises, signal.SIGPIPE, left.write, 1, MSG_NOSIGNAL)
    t.see(raises, signal.SIGPIPE, left.write, 0)
    reader = Blocked(left, "read", MIB, MSG_WAITALL)
    right.write(200 * KIB)
    right.close()
    t.see(reader.result)
    t.settle(left)
    left, right = t.pair(**SMALL_BUFFERS)
    reader = Blocked(left, "read", 1)
    left.shutdown(SHUT_RD)
    t.see(reader.result)
    right.write(10)
    t.settle(left, right)
    t.see(left.read, 100)
    t.see(left.read, 100)
    fill_for_good(left, right)
    writer = Blocked(left, "write_all", 200 * KIB)
    left.shutdown(SHUT_WR)
    wait_for(writer.has_returned, "the shutdown to end a write")
    t.see(right.read_all, left.sent)
    t.see(right.read, 1)


def resets(t: Trial) -> None:
    def close_with_unread(left: Stream, right: Stream) -> None:
        left.write(10)
        t.settle(right)
        right.close()

    def write_after_close(left: Stream, right: Stream) -> None:
        right.close()
        t.settle(left)
        t.see(left.write, 10)
        t.settle(left)
        t.see(left.unsent, sdp=0)

    def write_after_shutdown(left: Stream, right: Stream) -> None:
        right.shutdown(SHUT_RDWR)
        t.settle(left, right)
        t.see(left.write, 10)

    for cause in close_with_unread, write_after_close, write_after_shutdown, lambda _, right: right.abort():
        for order in "rrrww", "wwrr", "erwr":
            t.context = f"{cause.__name__} {order}"
            left, right = t.pair()
            right.write(100)
            t.settle(left)
            cause(left, right)
            t.settle(left, right)
            calls = {"r": (left.read, 1000), "w": (left.write, 1), "e": (left.error,)}
            for letter in order:
                t.see(raises, signal.SIGPIPE, *calls[letter])
            try_everything(t, left)
    t.context = "blocked"
    left, right = t.pair()
    reader = Blocked(left, "read", 1)
    right.abort()
    t.see(reader.result)
    left, right = t.pair(**SMALL_BUFFERS)
    writer = Blocked(left, "write_all", *[1000] * 1000)
    right.await_event("IN")
    right.close()
    wait_for(writer.has_returned, "the reset to end a write")
    t.note(left.events())


def lingering(t: Trial) -> None:
    """What was written arrives after the close, however long that waited."""
    for linger in None, 1, PATIENCE:
        t.context = f"linger {linger}"
        left, right = t.pair(**SMALL_BUFFERS)
        fill_for_good(left, right)
        if linger:
            left.set(SO_LINGER=linger)
        start = time.monotonic()
        closing = Blocked(left, "close") if linger == PATIENCE else t.see(left.close)
        if linger == 1:
            t.note(time.monotonic() - start > 0.95)
        t.see(right.read_all, left.sent)
        t.see(right.read, 1)
        if linger == PATIENCE:
            t.see(closing.result, PATIENCE / 2)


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
            left = t.socket(TCP_NODELAY=1, **SMALL_BUFFERS).dial(listener.getsockname())
            edge("IN")
        poller.unregister(listener)
        right = [t.keep(listener.take()) for _ in range(2)][1]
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


def in_child(work: Callable[[], Any]) -> int:
    if (pid := os.fork()) == 0:
        status = 1
        try:
            work()
            status = 0
        finally:
            os._exit(status)
    return pid


def shared_descriptors(t: Trial) -> None:
    left, right = t.pair()
    copy = t.keep(Stream(fd=os.dup(left.fileno())))
    left.close()
    copy.send(b"dup")
    t.settle(right)
    t.see(lambda: os.waitpid(in_child(lambda: copy.send(b"child")), 0)[1])
    t.settle(right)
    t.see(right.recv, 100)
    child = in_child(signal.pause)
    copy.close()
    t.see(right.recv, 100, MSG_DONTWAIT)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    t.see(right.recv, 100)
    listener = t.listener()
    children = [in_child(lambda: listener.take().write(1000)) for _ in range(3)]
    for _ in children:
        t.see(t.socket().dial(listener.getsockname()).read, 2000, MSG_WAITALL)
    t.note([os.waitpid(child, 0)[1] for child in children])


def random_calls(seed: int, t: Trial) -> None:
    dice, ends, history = random.Random(seed), t.pair(SO_OOBINLINE=seed % 4 == 3), []
    urgent = MSG_OOB if seed % 2 else 0
    for step in range(30):
        alive = [end for end in ends if end.fileno() >= 0]
        if not alive:
            return
        end, size = dice.choice(alive), dice.choice((1, 2, 100, 4096, 4097))
        # Little enough that neither kind of socket runs out of room.
        sends = [("send", dice.randbytes(size), flags) for flags in (0, 0, urgent) if end.sent < 20000]
        reads = [("recv", size, flags | MSG_DONTWAIT) for flags in (0, 0, MSG_PEEK, MSG_WAITALL, urgent)]
        endings = [*(("shutdown", how) for how in (SHUT_RD, SHUT_WR, SHUT_WR, SHUT_RDWR)), ("close",), ("abort",)]
        name, *args = dice.choice(endings if dice.random() < step / 100 else [*sends, *sends, *reads, ("error",)])
        end.sent += size if name == "send" else 0
        history.append(f"{'LR'[ends.index(end)]}.{name}{[len(arg) if type(arg) is bytes else arg for arg in args]}")
        t.context = f"seed {seed}, step {step}, after {' '.join(history[-8:])}"
        t.see(getattr(end, name), *args)
        t.settle(*ends)


SCRIPTS = {
    "names": [each_state, bad_addresses, port_conflicts, ports_of_connections, families, options],
    "connections": [connecting, accepting, full_backlog, shared_descriptors],
    "data": [reading_and_writing, files_and_pipes, full_buffers, urgent_data, edges, signals, signal_driven],
    "endings": [half_close, resets, lingering],
}


@test(needs=["sdp"], variants={name: [scripts] for name, scripts in SCRIPTS.items()}, seconds=300)
def scripted(a: Host, scripts: list[Callable[[Trial], None]]) -> None:
    figures(outcomes_compared=a.call(compare, scripts))


@test(needs=["sdp"], seconds=600)
def seeded(a: Host) -> None:
    """SDP_SEEDS=FIRST:END chooses other sequences."""
    seeds = range(*map(int, os.environ.get("SDP_SEEDS", f"0:{rounds(24)}").split(":")))
    figures(outcomes_compared=a.call(compare, [functools.partial(random_calls, seed) for seed in seeds]))

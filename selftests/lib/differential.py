# SPDX-License-Identifier: GPL-2.0
"""Runs a script on TCP and then on SDP, and compares what it sees. Both ends are in one process, on one address."""
import contextlib
import errno
import os
import random
import socket
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from . import moving, sdp as sdp_module, system
from .checks import check, wait_for
from .ksft import KsftFailEx
from .stream import TCP_CLOSE, Address, Stream

SAME = object()
TCP_LISTEN = 10


def outcome(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """What a call returns, or the name of its errno."""
    try:
        value = function(*args, **options)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "a socket" if isinstance(value, Stream) else value


def appearance(sock: Stream) -> tuple[Any, ...]:
    """All that can be seen of a socket without changing it."""
    events, at_mark = sock.events(), outcome(sock.at_mark)
    # FIONREAD stops at the mark.
    hidden = at_mark == 1 and "IN" in events and "RDHUP" not in events
    beyond = outcome(lambda: len(sock.recv(1 << 16, socket.MSG_PEEK | socket.MSG_DONTWAIT))) if hidden else None
    return events, f"state {sock.state()}", f"unread {outcome(sock.unread)}", f"mark {at_mark}", beyond


class Trial:
    """One run of a script. The one on SDP is given the transcript of the one on TCP."""

    def __init__(self, address: str, address6: str, expected: list[Any] | None = None, stirs: bool = False) -> None:
        self.address, self.address6, self.expected, self.stirs = address, address6, expected, stirs
        self.on_sdp = expected is not None
        self.transcript: list[Any] = []
        self.differences: list[str] = []
        self.sockets: list[Stream] = []
        self.context = ""

    def keep(self, sock: Stream) -> Stream:
        self.sockets.append(sock)
        return sock

    def socket(self, ipv6: bool = False, **options: int) -> Stream:
        return self.keep(Stream(self.on_sdp, ipv6)).set(**options)

    def listener(self, backlog: int = 16, **options: int) -> Stream:
        return self.socket(**options).listen_on(self.address, 0, backlog)

    def join(self, listener: Stream, name: Address | None = None, **options: int) -> tuple[Stream, Stream]:
        name = name or listener.getsockname()
        ends = self.socket(":" in name[0], **options).connect_to(name), self.keep(listener.accept_one())
        self.prepare(*ends)
        return ends

    def prepare(self, left: Stream, right: Stream) -> None:
        """Is given each new connection."""

    def stir(self) -> None:
        """Is called before each step that is compared."""

    def pair(self, **options: int) -> tuple[Stream, Stream]:
        with self.listener(TCP_NODELAY=1, **options) as listener:
            return self.join(listener, TCP_NODELAY=1, **options)

    def unused_name(self) -> Address:
        """Where nothing listens, or will."""
        holder = self.socket()
        holder.bind((self.address, 0))
        return holder.getsockname()

    def see(self, function: Callable[..., Any], *args: Any, sdp: Any = SAME, **options: Any) -> Any:
        """Makes a call whose outcome must be as on TCP, or else the documented one that `sdp` gives."""
        self.stir()
        value = outcome(function, *args, **options)
        self.record(value, sdp)
        return value

    def note(self, value: Any, sdp: Any = SAME) -> None:
        self.record(value, sdp)

    def record(self, value: Any, sdp: Any = SAME) -> bool:
        self.transcript.append(value)
        if self.expected is None:
            return True
        on_tcp = self.expected[len(self.transcript) - 1]
        sdp = sdp if self.on_sdp else SAME
        if value == on_tcp if sdp is SAME else value == sdp != on_tcp:
            return True
        frame = sys._getframe(2)
        listed = "" if sdp is SAME else f", listed as {sdp!r}"
        self.differences.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} {self.context}: "
                                f"TCP {on_tcp!r:.250}, SDP {value!r:.250}{listed}")
        return False

    def settle(self, *socks: Stream) -> None:
        """Waits until TCP has nothing in flight, or until SDP's sockets look as TCP's did then."""
        socks = tuple(sock for sock in socks if sock.fileno() >= 0)

        def look() -> list[Any]:
            return [appearance(sock) for sock in socks]
        if self.expected is None:
            wait_for(lambda: all([tcp_is_quiet(sock) for sock in socks]), "TCP to settle")
        else:
            with contextlib.suppress(KsftFailEx):
                wait_for(lambda: look() == self.expected[len(self.transcript)], "SDP to settle")
        check(self.record(look()), "what follows would mean nothing")

    def close(self) -> None:
        for sock in self.sockets:
            if sock.fileno() >= 0:
                sock.abort()


class MovedTrial(Trial):
    """The second run is on TCP sockets too, whose bytes have moved. No difference is allowed."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.is_second, self.on_sdp = self.on_sdp, False
        self.rng = random.Random(len(self.expected or ()))

    def socket(self, ipv6: bool = False, **options: int) -> Stream:
        sock = super().socket(ipv6, **options)
        return sock.with_ulp() if self.is_second else sock

    def prepare(self, left: Stream, right: Stream) -> None:
        if self.is_second and not {left.status().why, right.status().why} & {"no_device", "option"}:
            moving.move(left, right)
            wait_for(lambda: not left.unsent() + right.unsent(), "the bytes that have moved it to arrive")

    def stir(self) -> None:
        if not (self.is_second and self.stirs):
            return
        chance = self.rng.random()
        if chance < 0.15:
            system.write(f"{sdp_module.DEBUGFS}/return", "all")
        elif chance < 0.4:
            # Time for the next offer, or for a part of it.
            time.sleep(self.rng.choice((0.005, 0.03, 0.08)))


def tcp_is_quiet(sock: Stream) -> bool:
    sock.set(TCP_QUICKACK=1)
    return sock.state() in (TCP_CLOSE, TCP_LISTEN) or sock.unsent() == 0


def compare(host: Any, scripts: Iterable[Callable[[Trial], None]], kind: Callable[..., Trial] = Trial) -> int:
    """Fails with the differences of all the scripts. Returns how many outcomes were compared."""
    differences, compared = [], 0
    for script in scripts:
        with contextlib.closing(kind(host.address, host.address6)) as tcp:
            script(tcp)
        with contextlib.closing(kind(host.address, host.address6, tcp.transcript)) as sdp:
            try:
                script(sdp)
                check(len(sdp.transcript) == len(tcp.transcript) > 0, "the transcripts differ in length")
            except (KsftFailEx, OSError, IndexError) as error:
                line = error.__traceback__.tb_next.tb_lineno if error.__traceback__.tb_next else "its end"
                sdp.differences.append(f"{getattr(script, '__name__', 'a script')} stopped at {line}: {error!r}")
        differences += sdp.differences
        compared += len(sdp.transcript)
    check(not differences, "SDP differs from TCP:\n" + "\n".join(differences[:60]))
    return compared

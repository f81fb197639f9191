# SPDX-License-Identifier: GPL-2.0
"""SDP and TCP sockets that know what each byte of their two streams must be."""
import ctypes
import errno
import fcntl
import functools
import os
import select
import socket
import struct
import termios
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import system
from .checks import PATIENCE, check, check_equal, wait_for
from .pattern import NOISE, STARTS, check_bytes
from .remote import Remote
from .sdp import AF_SDP, SDP_STATUS, SOL_SDP
from .uapi import KIB

SIOCATMARK = 0x8905
EVENTS = {name: getattr(select, f"POLL{name}") for name in ("IN", "OUT", "PRI", "RDHUP", "HUP", "ERR")}
TCP_CLOSE = 7
TCP_ULP = 31
Address = tuple[Any, ...]


class Status(NamedTuple):
    """struct sdp_status"""
    sent: int
    received: int
    moves: int
    returns: int
    sending: bool
    receiving: bool
    why: str


@functools.cache
def cycles(count: int) -> memoryview:
    return memoryview(NOISE[:STARTS] * count)


def stream_bytes(seed: int, offset: int, length: int) -> memoryview:
    """The period is a prime, so that a piece that is lost or doubled shifts all that follows."""
    start = (seed * 7919 + offset) % STARTS
    return cycles(2 << (length // STARTS).bit_length())[start:start + length]


def event_names(mask: int) -> str:
    return " ".join(name for name, bit in EVENTS.items() if mask & bit)


def checked(result: int) -> int:
    if result < 0:
        system.raise_errno()
    return result


class Stream(socket.socket, Remote):
    """Python is told the family of its addresses, and never that it does not block."""

    def __init__(self, sdp: bool = True, ipv6: bool = False, fd: int | None = None) -> None:
        family = socket.AF_INET6 if ipv6 else socket.AF_INET
        fresh = checked(system.libc.socket(AF_SDP if sdp else family, socket.SOCK_STREAM, 0)) if fd is None else fd
        super().__init__(family, socket.SOCK_STREAM, 0, fresh)
        self.sent = self.received = self.send_seed = self.receive_seed = 0
        if fd is None:
            self.limit_waits(PATIENCE)

    def with_ulp(self) -> "Stream":
        self.setsockopt(socket.IPPROTO_TCP, TCP_ULP, b"sdp")
        return self

    def status(self) -> Status:
        *numbers, why = struct.unpack("QQII??30s", self.getsockopt(SOL_SDP, SDP_STATUS, 56))
        return Status._make([*numbers, why.rstrip(b"\0").decode()])

    def limit_waits(self, seconds: float) -> None:
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            self.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds), int(seconds % 1 * 1e6)))

    def set(self, **options: int) -> "Stream":
        for name, value in options.items():
            self.setsockopt(*option_named(name), struct.pack("ii", 1, value) if name == "SO_LINGER" else value)
        return self

    def get(self, name: str) -> int:
        return self.getsockopt(*option_named(name))

    def blocking(self, blocks: bool) -> "Stream":
        os.set_blocking(self.fileno(), blocks)
        return self

    def listen_on(self, address: str, port: int = 0, backlog: int = 16) -> "Stream":
        self.bind((address, port))
        self.listen(backlog)
        return self

    def connect_to(self, name: Address) -> "Stream":
        self.connect(name)
        self.send_seed, self.receive_seed = self.port(), self.port() + 1
        return self

    def accept_one(self) -> "Stream":
        fd, peer = self._accept()
        taken = Stream(ipv6=self.family == socket.AF_INET6, fd=fd)
        taken.send_seed, taken.receive_seed = peer[1] + 1, peer[1]
        return taken

    def port(self) -> int:
        return self.getsockname()[1]

    def peer_port(self) -> int:
        """Of an accepted socket, even if its connection has ended."""
        return self.receive_seed

    def ask(self, request: int) -> int:
        return struct.unpack("i", fcntl.ioctl(self, request, bytes(4)))[0]

    def unread(self) -> int:
        return self.ask(termios.FIONREAD)

    def unsent(self) -> int:
        return self.ask(termios.TIOCOUTQ)

    def at_mark(self) -> int:
        return self.ask(SIOCATMARK)

    def state(self) -> int:
        return self.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0]

    def error(self) -> str | None:
        return errno.errorcode.get(self.get("SO_ERROR"))

    def events(self) -> str:
        poller = select.poll()
        poller.register(self, sum(EVENTS.values()))
        return event_names(sum(mask for _, mask in poller.poll(0)))

    def await_event(self, name: str, seconds: float = PATIENCE) -> None:
        """Sleeps in the kernel, so that a missing wake-up shows."""
        poller = select.poll()
        poller.register(self, EVENTS[name])
        check(poller.poll(1000 * seconds), f"waited {seconds} s for POLL{name}")

    def raw(self, name: str, *args: Any) -> int:
        """A call of the C library on this descriptor. Python would check its arguments, and repeat it after EINTR."""
        return checked(getattr(system.libc, name)(self.fileno(), *args))

    def write(self, length: int, flags: int = 0) -> int:
        """One call, for the next bytes of the stream."""
        count = self.send(stream_bytes(self.send_seed, self.sent, length), flags)
        self.sent += count
        return count

    def write_all(self, *lengths: int) -> None:
        for length in lengths:
            check_equal(self.write(length), length, "bytes taken by a blocking write")

    def write_once(self, length: int) -> int:
        """Like write, but a signal ends it."""
        count = self.raw("send", bytes(stream_bytes(self.send_seed, self.sent, length)), ctypes.c_size_t(length), 0)
        self.sent += count
        return count

    def fill(self, piece: int = 32 * KIB) -> int:
        """Writes until it would block, and returns how much has been written in all."""
        try:
            while True:
                self.write(piece, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return self.sent

    def read(self, length: int, flags: int = 0) -> int:
        data = self.recv(length, flags)
        check_bytes(data, bytes(stream_bytes(self.receive_seed, self.received, len(data))), f"from {self.received}")
        if not flags & socket.MSG_PEEK:
            self.received += len(data)
        return len(data)

    def read_all(self, total: int, piece: int = 256 * KIB, flags: int = 0) -> None:
        end = self.received + total
        while self.received < end:
            if flags & socket.MSG_DONTWAIT:
                self.await_event("IN")
            check(self.read(min(piece, end - self.received), flags), f"the stream ended at {self.received} of {end}")

    def totals(self) -> tuple[int, int]:
        return self.sent, self.received

    def abort(self) -> None:
        self.set(SO_LINGER=0).close()


def option_named(name: str) -> tuple[int, int]:
    levels = {"SO": socket.SOL_SOCKET, "TCP": socket.IPPROTO_TCP, "IP": socket.IPPROTO_IP, "IPV6": socket.IPPROTO_IPV6}
    return levels[name.split("_")[0]], getattr(socket, name)


class Blocked(Remote):
    """A call in a thread of its own. Making it waits until the thread sleeps in a system call on the descriptor."""

    def __init__(self, on: Any, function: Callable[..., Any] | str, *args: Any) -> None:
        self.argument = [hex(on.fileno())]
        self.outcome: Any = None
        function = getattr(on, function) if isinstance(function, str) else function
        self.thread = threading.Thread(target=self.run, args=(function, args), daemon=True)
        self.thread.start()
        self.await_sleep()

    def run(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        try:
            self.outcome = function(*args)
        except Exception as error:
            self.outcome = error

    def task_file(self, name: str) -> str:
        try:
            return system.read(f"/proc/self/task/{self.thread.native_id}/{name}")
        except (FileNotFoundError, ProcessLookupError):
            return ""

    def await_sleep(self) -> None:
        def asleep() -> bool:
            check(self.thread.is_alive(), f"a call that should block gave {self.outcome!r:.100}")
            return self.task_file("syscall").split()[1:2] == self.argument and "(sleeping)" in self.task_file("status")
        wait_for(asleep, "a call to block")

    def signal(self, number: int) -> None:
        """Returns once the thread has taken it."""
        checked(system.libc.tgkill(os.getpid(), self.thread.native_id, number))
        wait_for(lambda: "SigPnd:\t0000000000000000" in (status := self.task_file("status")) or not status, "a signal")

    def has_returned(self) -> bool:
        return not self.thread.is_alive()

    def result(self, seconds: float = PATIENCE) -> Any:
        self.thread.join(seconds)
        check(self.has_returned(), f"a call is still blocked after {seconds} s")
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome

# SPDX-License-Identifier: GPL-2.0
"""Shutdowns, resets and closes."""
import signal
import time
from collections.abc import Callable
from socket import MSG_NOSIGNAL, MSG_WAITALL, SHUT_RD, SHUT_RDWR, SHUT_WR
from typing import Any

from lib.checks import PATIENCE, wait_for
from lib.differential import MovedTrial, Trial, outcome
from lib.stream import Blocked, Stream
from lib.uapi import KIB, MIB

from .common import SMALL_BUFFERS, fill_for_good, try_everything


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
        # A closed socket that awaits the Resume record can acknowledge bytes before it resets the connection.
        if not isinstance(t, MovedTrial):
            t.see(left.unsent)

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


def resets_under_calls(t: Trial) -> None:
    left, right = t.pair()
    reader = Blocked(left, "read", 1)
    right.abort()
    t.see(reader.result)
    t.context = "a write that has taken nothing reports it"
    left, right = t.pair(**SMALL_BUFFERS)
    fill_for_good(left, right)
    writer = Blocked(left.set(**SMALL_BUFFERS), "write", 1)
    right.close()
    t.see(writer.result)
    t.note((left.events(), left.error()))
    for length in 200 * KIB, 4 * MIB:
        t.context = f"a write that has taken part of {length} leaves it pending"
        left, right = t.pair(**SMALL_BUFFERS)
        writer = Blocked(left, "write", length)
        right.await_event("IN")
        right.close()
        t.see(lambda: 0 < writer.result() < length)
        t.note((left.events(), left.error()))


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


SCRIPTS = [half_close, resets, resets_under_calls, lingering]

# SPDX-License-Identifier: GPL-2.0
"""Usage: unittests.py REPORT WITHOUT NAME...

Runs CPython's tests of those names, but for the cases that match the expression WITHOUT. REPORT gets a JSON object
with each case's outcome, its traceback, and the bytes that arrived by RDMA meanwhile.
"""
import contextlib
import fcntl
import json
import re
import socket
import sys
import termios
import time
import unittest
from collections.abc import Iterator
from typing import Any

SOL_SDP, SDP_STATUS, WHY_OFFSET = 1027, 2, 26
TCP_ESTABLISHED = 1
PENDING = b"short", b"no_offer", b"offering", b"busy"
# The thread that connects may be the one that accepts, and nothing moves before that.
CONNECT_SECONDS, ACCEPT_SECONDS = 0.25, 2
# All the waits of a case. A server that takes many clients in turn must not outlast their timeouts.
CASE_SECONDS = 3.0
# For the peer to say that it is ready.
SETTLE_SECONDS = 0.02
native_accept, native_connect, native_sendall = socket.socket.accept, socket.socket.connect, socket.socket.sendall
# Some tests replace it with a mock.
sleep = time.sleep
allowance = CASE_SECONDS


def await_move(sock: socket.socket, seconds: float) -> None:
    """Most of these connections would be over before they had moved. One without the ULP does not wait."""
    global allowance
    start = time.monotonic()
    end = start + min(seconds, allowance)
    with contextlib.suppress(OSError):
        while time.monotonic() < end:
            why = sock.getsockopt(SOL_SDP, SDP_STATUS, 56)[WHY_OFFSET:].rstrip(b"\0")
            sleep(SETTLE_SECONDS)
            if why not in PENDING or sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != TCP_ESTABLISHED:
                break
    allowance -= time.monotonic() - start


def accept(listener: socket.socket) -> tuple[socket.socket, Any]:
    sock, peer = native_accept(listener)
    await_move(sock, ACCEPT_SECONDS)
    return sock, peer


def connect(sock: socket.socket, address: Any) -> None:
    native_connect(sock, address)
    await_move(sock, CONNECT_SECONDS)


def deliver(sock: socket.socket, data: bytes) -> None:
    """test_epoll counts on the peer having the bytes when sendall() returns, as only loopback's has."""
    native_sendall(sock, data)
    while any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4))):
        sleep(SETTLE_SECONDS)
    sleep(SETTLE_SECONDS)


def received() -> int:
    with open("/sys/kernel/debug/sdp/counters") as file:
        return int(dict(map(str.split, file))["rx_bytes"])


def cases(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for member in suite:
        yield from cases(member) if isinstance(member, unittest.TestSuite) else [member]


class Result(unittest.TestResult):
    def __init__(self) -> None:
        super().__init__()
        self.rdma_bytes: dict[str, int] = {}

    def startTest(self, test: unittest.TestCase) -> None:
        global allowance
        allowance = CASE_SECONDS
        super().startTest(test)
        print(f"{time.monotonic():.1f} {test.id()}", flush=True)
        self.before = received()

    def stopTest(self, test: unittest.TestCase) -> None:
        super().stopTest(test)
        self.rdma_bytes[test.id()] = received() - self.before

    def report(self) -> dict[str, tuple[str, str, int]]:
        found = {name: ("passed", "", count) for name, count in self.rdma_bytes.items()}
        for outcome, entries in ("skipped", self.skipped), ("failed", self.failures + self.errors):
            for test, text in entries:
                # A subtest counts for its case.
                name = getattr(test, "test_case", test).id()
                found[name] = outcome, text, self.rdma_bytes.get(name, 0)
        return found


def main(report: str, without: str, *names: str) -> None:
    socket.socket.accept, socket.socket.connect = accept, connect
    if names[0].startswith("test.test_epoll."):
        socket.socket.sendall = deliver
    loaded = unittest.defaultTestLoader.loadTestsFromNames(names)
    if errors := unittest.defaultTestLoader.errors:
        sys.exit(errors[0])
    result = Result()
    unittest.TestSuite(case for case in cases(loaded) if not re.search(without, case.id())).run(result)
    with open(report, "w") as file:
        json.dump(result.report(), file)


if __name__ == "__main__":
    main(*sys.argv[1:])

# SPDX-License-Identifier: GPL-2.0
"""SDP connections between two hosts, and checked traffic on them."""
import errno
import itertools
import socket
import time
from collections.abc import Sequence
from typing import Any

from .checks import PATIENCE, check, check_equal, wait_for
from .host import Host
from .remote import Job
from .stream import Stream
from .uapi import KIB

# The edges of the first buffer size, several buffers, and enough for zero copy.
WRITES = (64, 4096, 1, 4097, 20000, 300, 70000, 4095, 300 * KIB, 13)
READS = (256 * KIB, 100, 64 * KIB, 4096, 256 * KIB)
SMALL_BUFFERS = {"SO_SNDBUF": 64 * KIB, "SO_RCVBUF": 64 * KIB}
# As zero_copy_wait_ms, so that a slow reader is not taken for an absent one.
ENDLESS_MS = 3_600_000
# Settings with which a write of 256 KiB is sent without a copy, however long its reader takes.
ZERO_COPY = {"zero_copy_threshold": 256 * KIB, "zero_copy_wait_ms": ENDLESS_MS}
# How a read or a write may learn that its connection has ended.
ENDINGS = errno.ECONNRESET, errno.ECONNABORTED, errno.ETIMEDOUT, errno.ENOBUFS, errno.EPIPE
CONNECT_ERRORS = *ENDINGS, errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENOMEM


def listen(host: Host, address: str = "address", backlog: int = 16, **options: int) -> Stream:
    """The address is a literal one, or the name of one of the host's."""
    address = getattr(host, address) if address.isidentifier() else address
    return host.stream(":" in address, **options).listen_on(address, 0, backlog)


def join(host: Host, listener: Stream, **options: int) -> tuple[Stream, Stream]:
    name = listener.getsockname()
    return host.stream(":" in name[0], **options).connect_to(name), listener.accept_one()


def try_to_join(host: Host, listener: Stream, errors: Sequence[int] = CONNECT_ERRORS) -> tuple[Stream, Stream] | None:
    """Returns None if the connection failed before it was accepted. Earlier ones that did are passed over."""
    client = host.stream()
    try:
        client.connect_to(listener.getsockname())
    except OSError as error:
        check(error.errno in errors, f"connect failed with {error}")
        return client.close()
    while True:
        wait_for(lambda: "IN" in listener.events() or "HUP" in client.events(), "a connection or its failure")
        if "IN" not in listener.events():
            return client.close()
        server = listener.accept_one()
        if server.peer_port() == client.port():
            return client, server
        server.close()


def connect(a: Host, b: Host, address: str = "address", **options: int) -> tuple[Stream, Stream]:
    """From a to b."""
    listener = listen(b, address, **options)
    ends = join(a, listener, **options)
    listener.close()
    return ends


def ping_pong(left: Stream, right: Stream) -> None:
    for source, sink in (left, right), (right, left):
        source.write_all(100)
        sink.read_all(100)


def line_of(host: Host, sock: Stream) -> dict[str, str]:
    """A connection's line in debugfs."""
    ports = [str(name[1]) for name in (sock.getsockname(), sock.getpeername())]
    (line,) = (line for line in host.sdp_sockets()
               if [line[end].split(":")[-1] for end in ("local", "remote")] == ports)
    return line


def await_no_connections(*hosts: Host) -> None:
    for host in hosts:
        wait_for(lambda: all(line["state"] == "listen" for line in host.sdp_sockets()), "the connections to go")


def drops(host: Host) -> dict[str, int]:
    reasons = {name[len("drop_"):]: count for name, count in host.sdp_counters().items() if name.startswith("drop_")}
    check(reasons, "SDP has no counters of drops")
    return {reason: count for reason, count in reasons.items() if count}


def ending(error: OSError) -> int:
    check(error.errno in ENDINGS, f"a stream ended with {error}")
    return error.errno


def keep_writing(sock: Stream, sizes: Sequence[int], count: int | None, pause: float = 0) -> int | None:
    """A job that writes count times or until stopped, and shuts down. Returns the errno that cut it short."""
    job = Job.current()
    try:
        for size in itertools.islice(itertools.cycle(sizes), count):
            if count is None and job.stopping.is_set():
                break
            while size:
                size -= sock.write(size)
            job.progress = sock.sent
            if pause:
                time.sleep(pause)
    except OSError as error:
        return ending(error)
    try:
        sock.shutdown(socket.SHUT_WR)
    except OSError as error:
        check_equal(error.errno, errno.ENOTCONN, "the error of a shutdown")
    return None


def drain(sock: Stream, sizes: Sequence[int]) -> int | None:
    """A job that reads to the end. Returns the errno, if that was an error."""
    job, size = Job.current(), itertools.cycle(sizes)
    try:
        while sock.read(next(size)):
            job.progress = sock.received
    except OSError as error:
        return ending(error)
    return None


class Duplex:
    """Traffic both ways on one connection: count writes each, or until finish()."""

    def __init__(self, left: Stream, right: Stream, count: int | None = None, writes: Sequence[int] = WRITES,
                 reads: Sequence[int] = READS, pause: float = 0) -> None:
        self.ends = left, right
        self.readers = [end.start(drain, reads) for end in self.ends]
        self.writers = [end.start(keep_writing, writes, count, pause) for end in self.ends]

    def advance(self, seconds: float = PATIENCE) -> None:
        """Waits, in each direction, for bytes that have not been written yet."""
        for writer, reader in zip(self.writers, self.readers[::-1]):
            reader.reach(writer.done_so_far() + 1, seconds)

    def outcome(self, seconds: float = 2 * PATIENCE) -> list[set[int]]:
        """Waits for the end, closes both sockets, and returns the errors that each reported.

        A socket reports its error once, so a reader may see a mere end of file if the writer beside it was told."""
        errors = [{job.result(seconds) for job in jobs} - {None} for jobs in zip(self.writers, self.readers)]
        totals = [end.totals() for end in self.ends]
        for told, (_, received), (sent, _), writer in zip(errors, totals, totals[::-1], self.writers[::-1]):
            whole = received == sent and writer.result() is None
            check(whole or told, f"an end of file and no error after {received} bytes of {sent}: {errors}")
        self.moved = sum(received for _, received in totals)
        for end in self.ends:
            end.close()
        return errors

    def stop(self) -> "Duplex":
        for writer in self.writers:
            writer.ask_to_stop()
        return self

    def finish(self) -> int:
        """Returns the bytes moved. Nothing may have gone wrong."""
        check_equal(self.stop().outcome(), [set(), set()], "errors")
        return self.moved


def exchange(a: Host, b: Host, **options: Any) -> int:
    return Duplex(*connect(a, b, **options), len(WRITES)).finish()


class CounterDelta:
    """How a host's counters have grown since this was made."""

    def __init__(self, host: Host) -> None:
        self.host, self.before = host, host.sdp_counters()

    def __getitem__(self, name: str) -> int:
        return self.host.sdp_counters()[name] - self.before[name]

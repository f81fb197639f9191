# SPDX-License-Identifier: GPL-2.0
"""Streams of numbered messages, checked byte for byte, once and in order."""
import itertools
import struct
import time

from .checks import PATIENCE, check_equal, wait_for
from .pattern import check_bytes, pattern
from .remote import Job
from .uapi import CONNECTED, KIB

END = b"end of stream after "
# Bare headers, fragment edges and several fragments, in a cycle short enough for a fault to land anywhere in it.
MIXED = (64, 0, 4096, 1000, 4097, 13, 20000, 8192, 300, 70000, 1, 16385)
SHORT_QUEUE = 128 * KIB
BURST = 5

seeds = itertools.count(1)


def numbered(seed, number, length):
    """A message that starts with its number, if there is room, and whose other bytes depend on that number."""
    return (struct.pack("<II", number, seed) + pattern(seed * 1009 + number, max(0, length - 8)))[:length]


def send_stream(sock, to, seed, sizes, count, pause, burst=BURST):
    job = Job.current()
    while job.progress != count and not (count is None and job.stopping.is_set()):
        sock.send(to, numbered(seed, job.progress, sizes[job.progress % len(sizes)]))
        job.progress += 1
        if pause and job.progress % burst == 0:
            time.sleep(pause)
    sock.send(to, END + b"%d" % job.progress)
    return job.progress


def receive_stream(sock, sender, seed, sizes):
    job = Job.current()
    while True:
        message = sock.receive()
        check_equal(message.sender, sender, "sender")
        if message.data.startswith(END):
            check_equal(job.progress, int(message.data[len(END):]), "messages received")
            return job.progress
        expected = numbered(seed, job.progress, sizes[job.progress % len(sizes)])
        check_bytes(message.data, expected, f"message {job.progress}")
        job.progress += 1


class Flow:
    """One stream from source to sink, of count messages or until finish(). It rests for pause after each burst."""

    burst = BURST

    def __init__(self, source, sink, sizes=MIXED, count=None, reading=True, pause=0):
        self.source, self.sink, self.sizes, self.seed = source, sink, tuple(sizes), next(seeds)
        self.receiver = None
        if reading:
            self.start_reading()
        self.sender = source.start(send_stream, sink.name, self.seed, self.sizes, count, pause, self.burst)

    def start_reading(self):
        self.receiver = self.sink.start(receive_stream, self.source.name, self.seed, self.sizes)

    def advance(self, seconds=PATIENCE):
        """Waits for the arrival of a message that has not been sent yet."""
        self.receiver.reach(self.sender.done_so_far() + 2, seconds)

    def finish(self):
        self.sender.ask_to_stop()
        received = self.receiver.result()
        check_equal(received, self.sender.result(), "messages received")
        return received


class Traffic:
    """Endless flows in both directions between two hosts, each on sockets of its own."""

    def __init__(self, a, b, sizes=MIXED, patience=PATIENCE, pause=0, **options):
        options.setdefault("send_buffer", SHORT_QUEUE)
        self.flows = []
        for source, sink in (a, b), (b, a):
            ends = source.socket(**options), sink.socket(**options)
            for end in ends:
                end.set_patience(patience)
            self.flows.append(Flow(*ends, sizes, pause=pause))
        self.advance()

    def advance(self, seconds=PATIENCE):
        for flow in self.flows:
            flow.advance(seconds)

    def time_to_resume(self, seconds=PATIENCE):
        """The seconds until another message has arrived in each direction."""
        start = time.monotonic()
        for flow, received in [(flow, flow.receiver.done_so_far()) for flow in self.flows]:
            flow.receiver.reach(received + 1, seconds)
        return time.monotonic() - start

    def finish(self):
        for flow in self.flows:
            flow.sender.ask_to_stop()
        return sum(flow.finish() for flow in self.flows)


def exchange(left, right, sizes=MIXED, count=None):
    """Sends each size, or count messages, in both directions at once."""
    count = len(sizes) if count is None else count
    flows = Flow(left, right, sizes, count), Flow(right, left, sizes, count)
    return sum(flow.finish() for flow in flows)


def ping_pong(left, right):
    """A round trip. It also shows that nothing else was waiting at either socket."""
    text = b"ping %d" % next(seeds)
    left.send(right.name, text)
    right.expect(text, left.name)
    right.send(left.name, text)
    left.expect(text, right.name)


def wait_for_older_connections(a, b):
    """A C peer remakes those of earlier tests by itself, and at its own pace."""
    wait_for(lambda: all(found.flags & CONNECTED for host in (a, b) for found in host.connections()),
             "every connection to be up")


def reset_and_wait(host):
    """Drops all of the host's connections, and fails if none ends."""
    before = host.reconnects()
    host.reset()
    wait_for(lambda: host.reconnects() > before, "the reset to end a connection")


def connect(a, b, **options):
    """A socket on each host, with the connection between them up."""
    ends = a.socket(**options), b.socket(**options)
    ping_pong(*ends)
    return ends

# SPDX-License-Identifier: GPL-2.0
"""Large writes that the reader takes straight from the writer's memory, and each way that they fall back."""
import ctypes
import errno
import mmap
import signal
import socket

from lib.checks import PATIENCE, check, check_equal, during, fails_with, figures, wait_for
from lib.children import hand_over, kill_on
from lib.host import Host
from lib.pattern import check_bytes
from lib.registry import test
from lib.stream import Blocked, Stream, stream_bytes
from lib.stream_traffic import ZERO_COPY, CounterDelta, await_no_connections, connect, drops, ping_pong
from lib.uapi import KIB, MIB, PAGE

APART = {"needs": ["sdp", "two guests", "regions"]}
LARGE = 256 * KIB


def advertise(a: Host, left: Stream, right: Stream, length: int = LARGE) -> Blocked:
    """Returns a write whose advert has arrived."""
    delta = CounterDelta(a)
    writer = left.call(Blocked, "write_once", length)
    right.await_event("IN")
    check_equal(delta["tx_adverts"], 1, "adverts")
    return writer


def write_pieces(sock: Stream, lengths: list[int]) -> int:
    """From separate buffers that start and end inside pages."""
    pieces = []
    for length in lengths:
        pieces.append(bytes(stream_bytes(sock.send_seed, sock.sent, length)))
        sock.sent += length
    return sock.sendmsg(pieces)


def read_pieces(sock: Stream, lengths: list[int]) -> None:
    pieces = [bytearray(length) for length in lengths]
    check_equal(sock.recvmsg_into(pieces, 0, socket.MSG_WAITALL)[0], sum(lengths), "bytes read")
    check_bytes(b"".join(pieces), bytes(stream_bytes(sock.receive_seed, sock.received, sum(lengths))), "the pieces")
    sock.received += sum(lengths)


@test(needs=["sdp", "regions"], tags=["sample-rxe", "sample-siw", "sample-model"])
def read_by_the_peer(a: Host, b: Host) -> None:
    a.sdp_tune(**ZERO_COPY)
    b.sdp_tune(zero_copy_threshold=LARGE)
    pinned = a.pinned_pages(), b.pinned_pages()
    left, right = connect(a, b)
    for length, piece in (LARGE - 1, MIB), (LARGE, MIB), (LARGE + 1, 70001), (3 * MIB + 5, 4 * MIB):
        with during(f"{length} bytes, read by {piece}"):
            sent, received = CounterDelta(a), CounterDelta(b)
            reader = right.call(Blocked, "read_all", 10 + length + 10, piece)
            left.write_all(10, length, 10)
            reader.result()
            moved = sent["tx_zero_copy_bytes"]
            check(length * 0.7 < moved <= length if length >= LARGE else moved == 0, f"{moved} bytes were not copied")
            check_equal(received["rx_zero_copy_bytes"], moved, "the reader's count")
    lengths = [LARGE + 3, 1, 0, 5000, LARGE + 77]
    reader = right.start(read_pieces, [100 * KIB + 1, 3, sum(lengths) - 100 * KIB - 4])
    check_equal(left.call(write_pieces, lengths), sum(lengths), "bytes written")
    reader.result(PATIENCE)
    delta, reader = CounterDelta(a), right.call(Blocked, "read_all", LARGE)
    check_equal(left.write(LARGE, socket.MSG_DONTWAIT), LARGE, "a write that may not block")
    reader.result()
    check_equal(delta["tx_adverts"], 0, "adverts for a write that may not block")
    wait_for(lambda: (a.pinned_pages(), b.pinned_pages()) == pinned, "the pages to be unpinned")
    check_equal((drops(a), drops(b)), ({}, {}), "drops")


@test(**APART)
def declined_or_cancelled(a: Host, b: Host) -> None:
    a.sdp_tune(**ZERO_COPY)
    b.sdp_tune(zero_copy_threshold=LARGE)
    pinned = a.pinned_pages()
    readers = {"small": lambda sock: sock.read_all(LARGE, 8 * KIB),
               "non-blocking": lambda sock: sock.read_all(LARGE, LARGE, socket.MSG_DONTWAIT),
               "peeking": lambda sock: (check_equal(sock.read(LARGE, socket.MSG_PEEK | socket.MSG_WAITALL), LARGE,
                                                    "bytes peeked at"), sock.read_all(LARGE))}
    for kind, read in readers.items():
        with during(f"a {kind} reader"):
            left, right = connect(a, b)
            sent, received = CounterDelta(a), CounterDelta(b)
            writer = advertise(a, left, right)
            read(right)
            check_equal(writer.result(), LARGE, "bytes written")
            left.write_all(LARGE)
            right.read_all(LARGE)
            check_equal((received["tx_send_instead"], sent["tx_adverts"], sent["tx_zero_copy_bytes"]), (1, 1, 0),
                        "refusals, adverts and bytes not copied")
    for writes in range(1, 100):
        reader = right.call(Blocked, "read_all", LARGE)
        left.write_all(LARGE)
        reader.result()
        if sent["tx_zero_copy_bytes"]:
            break
    check(sent["tx_zero_copy_bytes"], "zero copy was never tried again")
    figures(writes_until_tried_again=writes)

    with during("both write first"):
        ends, deltas = connect(a, b), (CounterDelta(a), CounterDelta(b))
        a.sdp_tune(zero_copy_wait_ms=20)
        for job in [end.start(Stream.write_all, LARGE) for end in ends]:
            job.result(PATIENCE)
        for end, delta in zip(ends, deltas):
            end.read_all(LARGE)
            check_equal((delta["tx_adverts"], delta["tx_zero_copy_bytes"]), (1, 0), "adverts and bytes not copied")
        check(deltas[0]["tx_cancels"] + deltas[1]["tx_cancels"] > 0, "neither advert was cancelled")
    with during("the reader stops half way"):
        a.sdp_tune(zero_copy_wait_ms=500)
        left, right = connect(a, b)
        delta, reader = CounterDelta(a), right.call(Blocked, "read_all", LARGE)
        left.write_all(2 * LARGE)
        reader.result()
        right.read_all(LARGE)
        check_equal(delta["tx_cancels"], 1, "cancels")
    wait_for(lambda: a.pinned_pages() == pinned, "the pages to be unpinned")
    check_equal((drops(a), drops(b)), ({}, {}), "drops")


def handle_signal(host: Host) -> None:
    signal.signal(signal.SIGUSR1, lambda *_: None)


def with_bad_memory(sock: Stream, call: str, protection: int) -> int:
    """A large send or recv whose buffer has this protection."""
    with mmap.mmap(-1, LARGE + PAGE, mmap.MAP_PRIVATE) as memory:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
        check_equal(ctypes.CDLL(None).mprotect(address, len(memory), protection), 0, "mprotect")
        return sock.raw(call, address, LARGE, 0)


@test(**APART)
def interrupted(a: Host, b: Host) -> None:
    a.sdp_tune(**ZERO_COPY)
    b.sdp_tune(zero_copy_threshold=LARGE)
    a.call(handle_signal)
    pinned = a.pinned_pages(), b.pinned_pages()
    for first in 0, 100 * KIB:
        with during(f"a signal after {first} bytes were read"):
            left, right = connect(a, b)
            writer = advertise(a, left, right, MIB)
            check(a.pinned_pages() > pinned[0], "the writer's pages are not pinned")
            right.read_all(first)
            writer.signal(signal.SIGUSR1)
            written = writer.result()
            check(written >= first, f"the write claims {written} bytes")
            left.write_all(10)
            left.close()
            right.read_all(written + 10 - first)
            check_equal(right.read(MIB), 0, "what follows the bytes that the writes claimed")
            right.close()
    with during("the writer is killed"):
        left, right = connect(a, b)
        pid = left.call(hand_over, Stream.write, MIB)
        right.await_event("IN")
        check(a.call(kill_on, pid), "the writer ended before it was killed")
        try:
            while right.read(MIB):
                pass
        except ConnectionResetError:
            pass
        right.close()
    with during("the reader closes"):
        left, right = connect(a, b)
        writer = advertise(a, left, right, MIB)
        right.close()
        try:
            check(writer.result() < MIB, "a write that nobody read succeeded")
        except ConnectionResetError:
            pass
        left.close()
    with during("bad buffers"):
        left, right = connect(a, b)
        with fails_with(errno.EFAULT):
            left.call(with_bad_memory, "send", 0)
        ping_pong(left, right)
        writer = advertise(a, left, right)
        right.read_all(1)
        with fails_with(errno.EFAULT):
            right.call(with_bad_memory, "recv", mmap.PROT_READ)
        right.read_all(LARGE - 1)
        check_equal(writer.result(), LARGE, "bytes written")
        left.close()
        right.close()
    await_no_connections(a, b)
    wait_for(lambda: (a.pinned_pages(), b.pinned_pages()) == pinned, "the pages to be unpinned")

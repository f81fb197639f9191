# SPDX-License-Identifier: GPL-2.0
"""The pool of receive chunks: it is used, it shows no earlier bytes, and it gives its memory back."""
from lib.checks import check, check_equal, figures, wait_for
from lib.host import Host
from lib.rds_socket import Socket
from lib.registry import test
from lib.traffic import Flow, connect, ping_pong
from lib.uapi import KIB, MIB

CHUNK = 4 * KIB
COUNTED = {"ours": "ab", "needs": ["test build"]}


def one_at_a_time(left: Socket, right: Socket, messages: list[bytes]) -> None:
    for message in messages:
        left.send(right.name, message)
        right.expect(message)


def chunks(host: Host) -> int:
    return int(host.live_objects().get("pool_chunks", 0))


def fill_pool(a: Host, b: Host) -> int:
    """Returns how many chunks there were just before all came back."""
    left, right = connect(a, b)
    before = b.count("recv_queued")
    flow = Flow(left, right, [MIB], 6, reading=False)
    wait_for(lambda: b.count("recv_queued") - before > 6, "the messages to arrive")
    held = chunks(b)
    check(held >= 6 * MIB // CHUNK, f"{held} chunks hold 6 MiB")
    flow.start_reading()
    flow.finish()
    return held


@test(ours="b")
def a_stream_reuses_its_chunks(a: Host, b: Host) -> None:
    left, right = connect(a, b)
    before = b.count("ib_rx_total_frags")
    one_at_a_time(left, right, [bytes([number]) * 256 * KIB for number in range(100)])
    allocated, used = b.count("ib_rx_total_frags") - before, 100 * 256 * KIB // CHUNK
    figures(allocated=allocated, used=used)
    check(allocated < used / 4, f"{allocated} chunks were allocated, for {used} that were received")


@test(ours="b", tags=["sample-model"])
def a_short_message_shows_nothing_of_a_longer_one(a: Host, b: Host) -> None:
    left, right = connect(a, b)
    for length in 1025, CHUNK - 1, CHUNK + 1, 32 * KIB - 1, 32 * KIB + 1, 70000:
        one_at_a_time(left, right, [b"\xff" * 128 * KIB, bytes(length)])


@test(**COUNTED)
def the_shrinker_empties_it(a: Host, b: Host) -> None:
    held = fill_pool(a, b)
    kept = chunks(b)
    b.write("/proc/sys/vm/drop_caches", 2)
    left = chunks(b)
    figures(held=held, kept=kept, left=left)
    check(kept - left >= 4 * MIB // CHUNK, f"{left} of {kept} chunks are left")
    ping_pong(*connect(a, b))


@test(**COUNTED)
def it_empties_itself_after_a_burst(a: Host, b: Host) -> None:
    fill_pool(a, b)
    ends = len(b.debugfs_connections())
    wait_for(lambda: chunks(b) <= ends * 3 * 32 * KIB // CHUNK, "only the idle buffers to be left")


@test(ours="ab", needs=["test build", "two guests"], tags=["closes-listener"])
def unread_chunks_outlive_their_device(a: Host, b: Host) -> None:
    left, right = connect(a, b)
    before = b.count("recv_queued")
    flow = Flow(left, right, [10 * CHUNK], 8, reading=False)
    wait_for(lambda: b.count("recv_queued") - before > 8, "the messages to arrive")
    b.delete_device()
    check_equal((chunks(b), b.live_objects().get("dma_maps", 0)), (80, 0), "chunks and mappings")
    flow.start_reading()
    flow.finish()
    check_equal(chunks(b), 0, "chunks, once they have been read")

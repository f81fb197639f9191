# SPDX-License-Identifier: GPL-2.0
"""What is written arrives, or the writer is told the truth about it, and no call outstays its limits."""
import errno
import os
import signal
import socket
import time

from lib import boot, module, relay, system
from lib.checks import PATIENCE, SLOWDOWN, check, check_equal, during, fails_with, wait_for
from lib.host import Host
from lib.registry import test
from lib.stream import Blocked, Stream, stream_bytes
from lib.stream_traffic import (ENDLESS_MS, SMALL_BUFFERS, ZERO_COPY, CounterDelta, await_no_connections, connect,
                                drops, ping_pong)
from lib.uapi import KIB, MIB

RELAYED = {"needs": ["sdp", "two guests", "relay"]}
TIMEOUT_MS = 400 * SLOWDOWN


def fill_send_buffer(left: Stream, right: Stream) -> int:
    """Leaves the first with bytes that it cannot send. Returns how many it has written."""
    wait_for(lambda: left.fill() and right.unread() >= 128 * KIB, "the peer's buffer to fill")
    return left.fill()


def try_to_unload(_host: Host) -> None:
    module.unload("sdp")


def read_to_the_end(sock: Stream, total: int) -> None:
    check("ERR" not in sock.events(), f"the reader has the error {sock.error()}")
    sock.read_all(total)
    check_equal(sock.read(1), 0, "the end of the stream")


@test(needs=["sdp"])
def late_reader(a: Host, b: Host) -> None:
    """It comes long after close_timeout_ms, to a writer that has closed with and without data still to send."""
    a.sdp_tune(close_timeout_ms=2 * TIMEOUT_MS)
    stuck, sent = connect(a, b, **SMALL_BUFFERS), connect(a, b)
    written = fill_send_buffer(*stuck)
    sent[0].write_all(1000)
    for left, _ in stuck, sent:
        left.close()
    sent[1].await_event("HUP")
    time.sleep(5 * TIMEOUT_MS / 1000)
    read_to_the_end(sent[1], 1000)
    read_to_the_end(stuck[1], written)


@test(needs=["sdp", "two guests"])
def unloading_waits_for_closed_sockets(a: Host, b: Host) -> None:
    left, right = connect(a, b, **SMALL_BUFFERS)
    written = fill_send_buffer(left, right)
    left.close()
    with fails_with(errno.EAGAIN):
        a.call(try_to_unload)
    read_to_the_end(right, written)
    # The peer has not closed, but nothing can be lost any more.
    a.sdp_unload()

    a.sdp_load()
    left, right = connect(a, b, **SMALL_BUFFERS)
    fill_send_buffer(left, right)
    left.close()
    a.sdp_reset()
    a.sdp_unload()


@test(**RELAYED)
def bytes_in_the_send_queue(a: Host, b: Host) -> None:
    """SIOCOUTQ counts a byte until it has arrived, and for ever if it never does."""
    left, right = connect(a, b, TCP_NODELAY=1)
    left.write_all(10, 5000, 300 * KIB)
    wait_for(lambda: left.unsent() == 0, "SIOCOUTQ to be 0")
    wait_for(lambda: right.unread() == 5010 + 300 * KIB, "the bytes to be readable")
    for lost in False, True:
        relay.impair(outage=1)
        left.write_all(7, 3000)
        for _ in range(3):
            check_equal(left.unsent(), 3007, "SIOCOUTQ during an outage")
            time.sleep(0.1)
        if lost:
            a.sdp_reset()
            await_no_connections(a)
            check_equal(left.unsent(), 3007, "SIOCOUTQ after the end")
        relay.heal()
        wait_for(lambda: lost or left.unsent() == 0, "SIOCOUTQ to be 0")


@test(needs=["sdp"])
def user_timeout(a: Host, b: Host) -> None:
    """It ends a writer whose peer takes nothing, and spares one that is idle or whose peer keeps reading."""
    left, right = connect(a, b, **SMALL_BUFFERS, TCP_USER_TIMEOUT=3 * TIMEOUT_MS)
    check_equal([end.get("TCP_USER_TIMEOUT") for end in (left, right)], [3 * TIMEOUT_MS] * 2, "the option")
    with fails_with(errno.EINVAL):
        left.set(TCP_USER_TIMEOUT=-1)
    ping_pong(left, right)
    end = time.monotonic() + 5 * TIMEOUT_MS / 1000
    while time.monotonic() < end:
        left.fill()
        right.read_all(100 * KIB)
        time.sleep(0.1)
    check_equal(drops(a), {}, "drops while the reader reads")
    with fails_with(errno.ETIMEDOUT):
        while left.write(64 * KIB):
            pass
    wait_for(lambda: a.sdp_count("drop_user_timeout") == 1, "the drop to be counted")


@test(**RELAYED)
def dead_peer(a: Host, b: Host) -> None:
    """rxe retries for ever, and siw for as long as TCP does."""
    a.sdp_tune(peer_timeout_ms=3 * TIMEOUT_MS)
    small, stuck, impatient, idle = (connect(a, b, **SMALL_BUFFERS) for _ in range(4))
    ping_pong(*idle)
    wait_for(lambda: idle[0].unsent() == 0, "the ping to be confirmed")
    fill_send_buffer(*stuck)
    time.sleep(5 * TIMEOUT_MS / 1000)
    check_equal(drops(a), {}, "drops while the peer is alive")
    relay.impair(outage=1)
    small[0].write_all(1)
    impatient[0].set(TCP_USER_TIMEOUT=TIMEOUT_MS).write_all(1)
    for name, (left, _) in {"one byte": small, "a full buffer": stuck, "TCP_USER_TIMEOUT": impatient}.items():
        with during(name), fails_with(errno.ETIMEDOUT):
            left.read(1)
    relay.heal()
    ping_pong(*idle)


def write_and_scribble(sock: Stream, length: int) -> int:
    """One call, whose buffer is wiped as soon as it has returned."""
    data = bytearray(stream_bytes(sock.send_seed, sock.sent, length))
    count = sock.send(data)
    data[:] = bytes(length)
    sock.sent += count
    return count


def handle_signal(_host: Host) -> None:
    signal.signal(signal.SIGUSR1, lambda *_: None)


@test(needs=["sdp", "two guests", "relay", "regions"])
def large_calls_in_an_outage(a: Host, b: Host) -> None:
    """Each returns while the outage lasts, and afterwards the reader gets what the writes claimed."""
    a.sdp_tune(peer_timeout_ms=ENDLESS_MS, **ZERO_COPY)
    b.sdp_tune(peer_timeout_ms=ENDLESS_MS, **ZERO_COPY)
    a.call(handle_signal)
    timed, signaled, read, timed_read = (connect(a, b, **SMALL_BUFFERS) for _ in range(4))
    for left, right in timed, signaled, read, timed_read:
        ping_pong(left, right)
        left.limit_waits(0)
        right.limit_waits(0)
    offers = [right.call(Blocked, "write_once", 256 * KIB) for _, right in (read, timed_read)]
    for left, _ in read, timed_read:
        wait_for(left.unread, "an advert")
        left.read_all(left.unread())
    relay.impair(outage=1)

    timed[0].limit_waits(0.3)
    timed[0].start(write_and_scribble, MIB).result(PATIENCE / 6)
    writer = signaled[0].call(Blocked, "write_once", MIB)
    writer.signal(signal.SIGUSR1)
    writer.result(PATIENCE / 6)
    timed_read[0].limit_waits(0.3)
    with fails_with(errno.EAGAIN):
        timed_read[0].start(Stream.read, MIB).result(PATIENCE / 6)
    reader = read[0].call(Blocked, "raw", "recv", bytes(64 * KIB), 64 * KIB, 0)
    reader.signal(signal.SIGUSR1)
    with fails_with(errno.EINTR):
        reader.result(PATIENCE / 6)

    relay.heal()
    for left, right in timed, signaled:
        right.read_all(left.totals()[0] - right.totals()[1])
        left.limit_waits(PATIENCE)
        ping_pong(left, right)
    for (left, _), offer in zip((read, timed_read), offers):
        left.limit_waits(PATIENCE)
        left.read_all(100 + 256 * KIB - left.totals()[1])
        check_equal(offer.result(), 256 * KIB, "bytes written")
    check_equal((drops(a), drops(b)), ({}, {}), "drops")


def freeze_briefly(_host: Host, writer: int) -> None:
    """With the freezer of suspend, which cgroup v1 has too."""
    group = "/tmp/freezer/writer"
    os.makedirs("/tmp/freezer", exist_ok=True)
    system.run("mount -t cgroup -o freezer none /tmp/freezer")
    try:
        os.mkdir(group)
        system.write(f"{group}/tasks", writer)
        system.write(f"{group}/freezer.state", "FROZEN")
        wait_for(lambda: system.read(f"{group}/freezer.state") == "FROZEN", "the writer to freeze", PATIENCE / 6)
    finally:
        system.write(f"{group}/freezer.state", "THAWED")
        system.write("/tmp/freezer/tasks", writer)
        os.rmdir(group)
        system.run("umount /tmp/freezer")


def thread_of(call: Blocked) -> int:
    return call.thread.native_id


@test(needs=["sdp", "two guests", "relay", "regions"])
def outage_during_zero_copy(a: Host, b: Host) -> None:
    """The writer has to wait for the peer. Nobody has to wait for the writer."""
    a.sdp_tune(peer_timeout_ms=ENDLESS_MS, **ZERO_COPY)
    left, right = connect(a, b)
    left.limit_waits(0)
    delta, writer = CounterDelta(a), left.call(Blocked, "write_once", 256 * KIB)
    wait_for(right.unread, "the advert")
    relay.impair(outage=1)
    with fails_with(errno.EAGAIN):
        left.start(Stream.send, b"x", socket.MSG_DONTWAIT).result(PATIENCE / 6)
    check("OUT" not in left.events(), "a socket that turns writers away is writable")
    left.limit_waits(0.3)
    with fails_with(errno.EAGAIN):
        left.start(Stream.send, b"x").result(PATIENCE / 6)
    left.limit_waits(PATIENCE)
    if "stock kernel" in boot.features(a.link):
        a.call(freeze_briefly, writer.call(thread_of))
    relay.heal()
    left.await_event("OUT")
    right.read_all(256 * KIB)
    check_equal((writer.result(), delta["tx_cancels"]), (256 * KIB, 1), "bytes written, and cancels")
    ping_pong(left, right)

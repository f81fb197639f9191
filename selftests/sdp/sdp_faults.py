# SPDX-License-Identifier: GPL-2.0
"""A connection may end with an error, but never with wrong, missing or doubled bytes, a hang or a leak."""
import contextlib
import errno
import itertools
import math
import random
import time

from lib import relay
from lib.checks import PATIENCE, SLOWDOWN, check, check_equal, during, fails_with, figures, rounds, wait_for
from lib.children import hand_over, kill
from lib.host import Host
from lib.kernel_log import provoke_line
from lib.registry import test
from lib.stream import Blocked, Stream
from lib.stream_traffic import (READS, SMALL_BUFFERS, ZERO_COPY, Duplex, await_no_connections, connect, drain, drops,
                                exchange, join, keep_writing, listen, ping_pong, try_to_join)
from lib.sweep import sweep
from lib.testbed import Testbed
from lib.uapi import KIB

APART = {"needs": ["sdp", "two guests"], "seconds": 240}
INJECTING = {"needs": ["sdp", "two guests", "test build"], "seconds": 300}
RELAYED = {"needs": ["sdp", "two guests", "relay"], "seconds": 300}
KEEPALIVE = {"SO_KEEPALIVE": 1, "TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 2}
SMALL_ZERO_COPY = {"zero_copy_threshold": 32 * KIB, "zero_copy_wait_ms": 200}
CUT_WRITES = 100, 20000, 100 * KIB, 1


def sweep_connections(a: Host, b: Host, kind: str, order: int, writes: list[int], reads: list[int]) -> None:
    """Faults are injected on a, which connects or accepts."""
    source, destination = (a, b)[::order]
    listener, broken = listen(destination), []

    def converse(step: int) -> None:
        ends = try_to_join(source, listener)
        if not ends or any(Duplex(*ends, len(writes), writes, reads).outcome()):
            broken.append(step)
    sweep(a, kind, converse)
    figures(connections_broken=len(broken))
    Duplex(*join(source, listener), len(writes), writes, reads).finish()
    listener.close()
    await_no_connections(a, b)


@test(**INJECTING)
def each_step_of_connecting(a: Host, b: Host) -> None:
    for order in 1, -1:
        sweep_connections(a, b, "connect", order, [100], [KIB])


@test(**INJECTING)
def each_refill(a: Host, b: Host) -> None:
    sweep_connections(a, b, "refill", -1, [100, 20000], [64 * KIB])


@test(**INJECTING)
def each_post(a: Host, b: Host) -> None:
    sweep_connections(a, b, "post", 1, [100, 20000, 1], [64 * KIB])


@test(needs=["sdp", "two guests", "test build", "regions"], seconds=300)
def each_step_of_zero_copy(a: Host, b: Host) -> None:
    for host in a, b:
        host.sdp_tune(**SMALL_ZERO_COPY)
    pinned = a.pinned_pages()
    for kind in "register", "post":
        sweep_connections(a, b, kind, 1, [48 * KIB], [64 * KIB])
    check(a.sdp_count("tx_zero_copy_bytes") and a.sdp_count("rx_zero_copy_bytes"), "zero copy was not used both ways")
    wait_for(lambda: a.pinned_pages() == pinned, "the pages to be unpinned")


def reset_after(host: Host, seconds: float) -> None:
    time.sleep(seconds)
    host.sdp_reset()


@test(**APART)
def reset_at_any_stage(a: Host, b: Host) -> None:
    for host in a, b:
        host.sdp_tune(**SMALL_ZERO_COPY)
    listener, rng, writes, broken = listen(b), random.Random(1), CUT_WRITES, 0
    for _ in range(2):
        start = time.monotonic()
        Duplex(*join(a, listener), len(writes), writes).finish()
        span = time.monotonic() - start
    for number in range(rounds(20) + 4):
        with during(f"round {number}"):
            resetting = (a, b)[number % 2].start(reset_after, span * rng.random() ** 2)
            ends = try_to_join(a, listener)
            broken += not ends or any(Duplex(*ends, len(writes), writes).outcome())
            resetting.result(PATIENCE)
    check(broken, "no reset hit a connection")
    figures(connections_broken=broken)
    exchange(a, b)


def talk(sock: Stream, seconds: float) -> None:
    end, sizes = time.monotonic() + seconds, itertools.cycle(CUT_WRITES)
    while time.monotonic() < end:
        sock.write(next(sizes))
        sock.read(64 * KIB)


def talk_then(sock: Stream, seconds: float, ending: str) -> None:
    if ending != "kill":
        talk(sock, seconds)
        return getattr(sock, ending)()
    pid = hand_over(sock, talk, math.inf)
    time.sleep(seconds)
    check(kill(pid), "the talker ended before it was killed")


@test(**APART)
def cut_at_random(a: Host, b: Host) -> None:
    """Either end closes, aborts or is killed under traffic. The other reads nothing wrong, and is told."""
    for host in a, b:
        host.sdp_tune(**SMALL_ZERO_COPY)
    listener, rng, pinned = listen(b), random.Random(1), (a.pinned_pages(), b.pinned_pages())
    for _, ending, order in itertools.product(range(rounds(4)), ("close", "abort", "kill"), (1, -1)):
        with during(f"{ending} at the {'connecting' if order == 1 else 'accepting'} end"):
            leaver, survivor = join(a, listener)[::order]
            reader, writer = survivor.start(drain, READS), survivor.start(keep_writing, CUT_WRITES, None)
            leaver.call(talk_then, 0.3 * SLOWDOWN * rng.random() ** 2, ending)
            reader.result(PATIENCE)
            check(writer.result(PATIENCE), "writing to a closed socket ended without an error")
            survivor.close()
    await_no_connections(a, b)
    wait_for(lambda: (a.pinned_pages(), b.pinned_pages()) == pinned, "the pages to be unpinned")
    exchange(a, b)


def fill_send_buffer(ends: tuple[Stream, Stream]) -> int:
    """Leaves the first with bytes that it cannot send. Returns how many it has written."""
    wait_for(lambda: ends[0].fill() and ends[1].unread() >= 64 * KIB, "the peer's buffer to fill")
    return ends[0].fill()


def orphans(host: Host) -> int:
    return sum(line.get("orphan") == "1" for line in host.sdp_sockets())


@test(needs=["sdp", "two guests", "regions"], seconds=240, tags=["closes-listener"])
def device_deleted(a: Host, b: Host) -> None:
    listeners = listen(a), listen(a, "0.0.0.0")
    names = [(a.address, listener.port()) for listener in listeners]
    unread, idle, lending = (connect(a, b) for _ in range(3))
    unread[1].write_all(50000)
    wait_for(lambda: unread[0].unread() == 50000, "the bytes to arrive")
    closed, lingering = (connect(a, b, **SMALL_BUFFERS) for _ in range(2))
    for ends in closed, lingering:
        fill_send_buffer(ends)
    closed[0].close()
    linger = lingering[0].set(SO_LINGER=3600).start(Stream.close)
    wait_for(lambda: orphans(a) == 2, "two closed sockets to be shown")
    unaccepted, busy = b.stream().connect_to(names[0]), Duplex(*connect(a, b, **SMALL_BUFFERS))
    busy.advance()
    a.sdp_tune(**ZERO_COPY)
    pinned_writer, reader = lending[0].call(Blocked, "write_all", 512 * KIB), idle[0].call(Blocked, "read", 1)
    connecting = a.stream().call(Blocked, "connect", (a.absent_neighbour(), 9))
    check(linger.running(), "a close did not linger")
    seconds = a.delete_device()
    check(seconds < 5 * SLOWDOWN, f"deleting the device took {seconds:.1f} s")
    left = {name: count for name, count in a.live_objects().items() if name not in ("cm_ids", "pool_chunks")}
    check_equal(left, {}, "what is left of the device")
    with fails_with(errno.ECONNABORTED):
        reader.result()
    with fails_with(errno.ECONNABORTED, errno.EHOSTUNREACH):
        connecting.result()
    linger.result(PATIENCE)
    wait_for(lambda: not orphans(a), "the closed sockets to go")
    wait_for(pinned_writer.has_returned, "a write of pinned pages to return")
    unread[0].read_all(50000)
    with fails_with(errno.ECONNABORTED):
        unread[0].read(1)
    check(errno.ECONNABORTED in busy.outcome()[0], "traffic did not end with ECONNABORTED")
    with fails_with(errno.ENETUNREACH):
        a.stream().connect((b.address, 9))
    check(drops(a).get("device_removed", 0) >= 7, f"drops: {drops(a)}")
    unaccepted.close()
    a.add_device()
    a.sdp_tune(zero_copy_wait_ms=20)
    for listener, name in zip(listeners, names):
        client = b.stream().connect_to(name)
        while (server := listener.accept_one()).peer_port() != client.port():
            server.close()
        ping_pong(client, server)
    figures(deletion_s=seconds, moved_afterwards=exchange(a, b))


def write_for_ever(sock: Stream) -> None:
    while True:
        sock.write(20000)


@test(**APART, tags=["closes-listener"])
def unloaded_under_the_peer(a: Host, b: Host) -> None:
    """Closed sockets have left connections behind, and the peer is sending and connecting."""
    for number in range(rounds(3)):
        with during(f"round {number}"):
            listener = listen(a)
            name = listener.getsockname()
            stuck, half_closed, flooded = (connect(a, b, **SMALL_BUFFERS) for _ in range(3))
            written = fill_send_buffer(stuck)
            flood = flooded[1].start(write_for_ever)
            flooded[0].read_all(50000)
            callers = [b.stream().blocking(False) for _ in range(4)]
            for sock in callers:
                sock.connect_ex(name)
            stuck[0].abort()
            for sock in half_closed[0], flooded[0], listener:
                sock.close()
            a.start(Host.sdp_unload).result(PATIENCE)
            a.sdp_load()
            with fails_with(errno.ECONNRESET, errno.EPIPE):
                flood.result(PATIENCE)
            with fails_with(errno.ECONNRESET):
                stuck[1].read_all(written + 1)
            for sock in *callers, half_closed[1]:
                # A peer that has nothing to say need not learn that the other end has gone.
                with contextlib.suppress(OSError):
                    sock.await_event("OUT")
                    sock.write(1)
                sock.await_event("HUP")
                sock.close()
    exchange(a, b)


@test(**RELAYED)
def loss(a: Host, b: Host) -> None:
    """Slight loss is always survived. Heavy loss and an outage may end the connection."""
    lost_before, survived = relay.dropped(), 0
    for fault in {"loss": 1, "delay_ms": 2}, {"loss": 30}, {"outage": 1}:
        with during(fault):
            stream = Duplex(*connect(a, b, **SMALL_BUFFERS, **KEEPALIVE | {"TCP_KEEPCNT": 10}))
            stream.advance()
            relay.impair(**fault)
            time.sleep(1.5)
            relay.heal()
            errors = stream.stop().outcome()
            check(fault.get("loss") != 1 or not any(errors), f"errors: {errors}")
            survived += not any(errors)
    wait_for(lambda: relay.dropped() > lost_before, "the relay to count what it dropped")
    figures(packets_dropped=relay.dropped() - lost_before, connections_that_survived=survived)
    exchange(a, b)


@test(**RELAYED)
def peer_falls_silent(a: Host, b: Host) -> None:
    listener = listen(b)
    probing, quiet, closing = join(a, listener), join(a, listener), join(a, listener)
    for ends in probing, quiet, closing:
        ping_pong(*ends)
    probing[0].set(**KEEPALIVE | {"TCP_KEEPCNT": 100})
    wait_for(lambda: a.sdp_count("keepalive_probes") >= 2, "probes")
    check_equal([end.events() for end in probing], ["OUT"] * 2, "events while the peer answers probes")
    relay.impair(outage=1)
    probing[0].set(**KEEPALIVE)
    a.sdp_tune(connect_timeout_ms=1000, close_timeout_ms=1000)
    closing[0].write_all(100)
    closing[0].close()
    caller = a.stream()
    with fails_with(errno.ETIMEDOUT):
        caller.connect(listener.getsockname())
    with fails_with(errno.ETIMEDOUT):
        probing[0].read(1)
    wait_for(lambda: sum(drops(a).values()) == 3, "the closed socket to give up too")
    check(set(drops(a)) <= {"connect_timeout", "close_timeout", "keepalive", "retries_exceeded"}, f"drops: {drops(a)}")
    a.sdp_tune(connect_timeout_ms=1000 * PATIENCE)
    relay.heal()
    ping_pong(*quiet)
    relay.impair(outage=1)
    quiet[0].fill()
    for sock in quiet[0], probing[0], caller:
        sock.close()
    start = time.monotonic()
    a.start(Host.sdp_unload).result(PATIENCE)
    figures(seconds_to_unload=time.monotonic() - start)
    a.sdp_load()
    relay.heal()
    exchange(a, b)


@test(needs=["sdp", "two guests", "lab", "relay"], seconds=400, tags=["reboots"])
def peer_reboots(a: Host, b: Host) -> None:
    """The peer comes back with the queue pair numbers and ports of connections that we still hold."""
    listener = listen(a)
    old = [join(b, listener) for _ in range(2)] + [connect(a, b)[::-1] for _ in range(2)]
    for ends in old:
        ping_pong(*ends)
        ends[0].write_all(1000)
        wait_for(lambda: ends[1].unread() == 1000, "the last data")
    # Or the peer's process, which ends first, could close them in good order.
    relay.impair(outage=1)
    b = Testbed.current.reboot_b()
    relay.heal()
    b.sdp_load()
    for _ in old:
        Duplex(*join(b, listener), 4).finish()
    beside = Duplex(*connect(a, b))
    for _, sock in old:
        sock.set(**KEEPALIVE).read_all(1000)
    for _, sock in old:
        with fails_with(errno.ECONNRESET, errno.ETIMEDOUT):
            sock.read(1)
    beside.advance()
    beside.finish()
    figures(**drops(a))


@test(needs=["sdp", "two guests", "relay", "rxe"])
def handshake_never_completes(a: Host, b: Host) -> None:
    """The first message stands in for the last one of the handshake, which is lost."""
    listener, lost_before = listen(b), relay.dropped()
    relay.impair(lose_rtu=1)
    left = a.stream().connect_to(listener.getsockname())
    left.write_all(100)
    right = listener.accept_one()
    right.read_all(100)
    ping_pong(right, left)
    wait_for(lambda: relay.dropped() > lost_before, "the relay to count what it dropped")


@test(needs=["sdp", "two guests"])
def drop_line_has_the_cm_status(a: Host, b: Host) -> None:
    def provoke() -> None:
        with fails_with(errno.EHOSTUNREACH):
            a.stream().connect((a.absent_neighbour(), 9))
        await_no_connections(a)
    line = provoke_line(a, provoke, "dropped: no_route")
    check("no_route (CM event " in line, line)

# SPDX-License-Identifier: GPL-2.0
"""SDP's buffered path, judged by its counters and by every byte."""
import errno
import os
import random
import socket
import time

from lib import relay, sdp, system, traffic
from lib.checks import PATIENCE, check, check_equal, during, fails_with, figures, rounds, wait_for
from lib.host import Host, one_for_each_kernel
from lib.registry import test
from lib.stream import Stream
from lib.stream_traffic import (ENDLESS_MS, SMALL_BUFFERS, CounterDelta, Duplex, await_no_connections, connect, drops,
                                exchange, join, line_of, listen, ping_pong)
from lib.uapi import KIB, MIB

APART = {"needs": ["sdp", "two guests"]}
HEADER, FIRST_SIZE = 16, 4112
TRACEFS = "/sys/kernel/tracing"
EVENTS = {"sdp_cm", "sdp_state", "sdp_drop", "sdp_post", "sdp_completion"}


@test(needs=["sdp"])
def sizes(a: Host, b: Host) -> None:
    """Both ways at once, copied and not, over IPv4 and IPv6 and to the host's own address."""
    writes = [1, 2, 63, 4095, 4096, 4097, 8192, 65519, 65520, 65536, 65537, 512 * KIB - 1, 512 * KIB, MIB + 1, 3 * MIB]
    moved = Duplex(*connect(a, b), len(writes), writes).finish()
    check_equal(moved, 2 * sum(writes), "bytes moved")
    for host in a, b:
        host.sdp_tune(zero_copy_threshold=0)
    delta = CounterDelta(a)
    moved += Duplex(*connect(a, b, "address6"), len(writes) - 1, writes).finish()
    check_equal(delta["tx_adverts"], 0, "adverts with zero copy turned off")
    moved += exchange(a, a)
    await_no_connections(a, b)
    counted = {name: sum(host.sdp_counters()[name] for host in one_for_each_kernel(a, b))
               for name in ("tx_bytes", "rx_bytes", "connects", "accepts", "closes")}
    check_equal(counted, {"tx_bytes": moved, "rx_bytes": moved, "connects": 3, "accepts": 3, "closes": 6}, "counters")
    check_equal((drops(a), drops(b)), ({}, {}), "drops")


def await_silence(*hosts: Host) -> None:
    """Fails if the two ends keep granting each other credits."""
    def silent() -> bool:
        before = [host.sdp_count("tx_messages") for host in hosts]
        time.sleep(0.3)
        return [host.sdp_count("tx_messages") for host in hosts] == before
    wait_for(silent, "an idle connection to fall silent")


def fill_both(a: Host, b: Host, ends: tuple[Stream, Stream], piece: int) -> list[int]:
    def stuck() -> list[int] | None:
        written = [end.fill(piece) for end in ends]
        await_silence(a, b)
        return written if [end.fill(piece) for end in ends] == written else None
    return wait_for(stuck, "the buffers to fill", 3 * PATIENCE)


def read_with_pauses(sock: Stream, total: int) -> None:
    rng = random.Random(sock.peer_port())
    while sock.received < total:
        time.sleep(rng.uniform(0, 0.3))
        sock.read_all(min(total - sock.received, rng.randrange(1, total)))


@test(needs=["sdp"], seconds=240)
def many_starved_streams(a: Host, b: Host) -> None:
    """With the smallest buffers and readers that pause, no sender misses the credit that it waits for."""
    listener, total = listen(b, SO_RCVBUF=1), 100 * KIB
    pairs = [join(a, listener, SO_SNDBUF=1) for _ in range(rounds(64))]
    jobs = [left.start(Stream.write_all, *[total // 5] * 5) for left, _ in pairs]
    wait_for(lambda: all(right.unread() for _, right in pairs), "each stream to start")
    await_silence(a, b)
    check(all(job.running() for job in jobs), "a writer never had to wait")
    for job in jobs + [right.start(read_with_pauses, total) for _, right in pairs]:
        job.result(2 * PATIENCE)
    check_equal((drops(a), drops(b)), ({}, {}), "drops")


@test(**APART)
def full_both_ways(a: Host, b: Host) -> None:
    """Nobody reads. The buffer sizes bound what is held, and the credits stay whole."""
    for size, piece in (16 * KIB, 100), (128 * KIB, 50000):
        with during(f"buffers of {size}, writes of {piece}"):
            ends = connect(a, b, SO_SNDBUF=size, SO_RCVBUF=size, TCP_NODELAY=1)
            written = fill_both(a, b, ends, piece)
            for host, end, count in zip((a, b), ends, written[::-1]):
                line = line_of(host, end)
                # The kernel doubles what it is asked for, and what was posted can always be filled.
                most = 2 * size + 16 * int(line["recv_size"])
                check(0 < end.unread() <= most and 0 < int(line["send_queue"]) <= 2 * size + piece,
                      f"of {count} bytes: {line}")
                check_equal((int(line["recv_queue"]), "OUT" in end.events()), (end.unread(), False), "a full socket")
            for end, count in zip(ends, written[::-1]):
                end.read_all(count)
            await_silence(a, b)
            ping_pong(*ends)
            written = [end.fill(piece) for end in ends]
            for end in ends:
                end.shutdown(socket.SHUT_WR)
            for end, count in zip(ends, written[::-1]):
                end.read_all(count - end.totals()[1])
                check_equal(end.read(1), 0, "the end of the stream")
    check_equal((drops(a), drops(b)), ({}, {}), "drops")


def take_turns(sock: Stream, count: int, first: bool) -> None:
    for _ in range(count):
        for turn in first, not first:
            sock.write_all(64) if turn else sock.read_all(64)


@test(needs=["sdp", "two guests", "large receives"])
def message_sizes(a: Host, b: Host) -> None:
    """Small writes share messages, round trips carry their own credits, and a stream makes the buffers grow."""
    count, messages = 2000, {}
    a.sdp_tune(zero_copy_threshold=0, shrink_after_ms=ENDLESS_MS)
    for no_delay in 0, 1:
        left, right = connect(a, b, TCP_NODELAY=no_delay)
        delta = CounterDelta(a)
        reader = right.start(Stream.read_all, 20 * count)
        left.write_all(*[20] * count)
        reader.result(PATIENCE)
        messages[no_delay] = delta["tx_messages"]
    check(messages[0] < count / 2, f"{count} small writes took {messages[0]} messages")
    left, right = connect(a, b)
    delta, echo = CounterDelta(a), right.start(take_turns, 100, False)
    left.call(take_turns, 100, True)
    echo.result(PATIENCE)
    check(100 <= delta["tx_messages"] <= 110, f"100 round trips took {delta['tx_messages']} messages")
    check_equal(line_of(a, left)["send_size"], str(FIRST_SIZE), "the size after small messages")
    delta = CounterDelta(b)
    left.write_all(200 * KIB)
    right.read_all(200 * KIB)
    ping_pong(left, right)
    size = int(line_of(b, right)["recv_size"])
    check(delta["resizes"] == 1 and size > FIRST_SIZE, f"receives of {size} bytes after a stream")
    check_equal(int(line_of(a, left)["send_size"]), size, "the sender's size")
    delta = CounterDelta(b)
    left.write_all(8 * (size - HEADER))
    right.read_all(8 * (size - HEADER))
    check(delta["rx_messages"] <= 10, f"8 buffers' worth took {delta['rx_messages']} messages")
    check_equal(line_of(a, left)["recv_size"], str(FIRST_SIZE), "the size in the idle direction")
    figures(coalesced=messages[0], with_no_delay=messages[1], grown_to=size)


@test(needs=["sdp", "two guests", "relay", "rxe"])
def small_writes_wait_unless_no_delay(a: Host, b: Host) -> None:
    """During an outage no send completes, however fast the guest is. On siw one would, as soon as TCP had it."""
    pairs, messages = [connect(a, b, TCP_NODELAY=no_delay) for no_delay in (0, 1)], []
    for ends in pairs:
        ping_pong(*ends)
    relay.impair(outage=1)
    for left, _ in pairs:
        delta = CounterDelta(a)
        left.write_all(*[20] * 8)
        messages.append(delta["tx_messages"])
    relay.heal()
    check_equal(messages, [2, 8], "messages for 8 writes, without and with TCP_NODELAY")
    for _, right in pairs:
        right.read_all(160)


@test(**APART)
def limits(a: Host, b: Host) -> None:
    listener = listen(b, backlog=2)
    name = listener.getsockname()
    waiting = [a.stream().blocking(False) for _ in range(8)]
    for sock in waiting:
        check_equal(sock.connect_ex(name), errno.EINPROGRESS, "a connect that does not block")
    wait_for(lambda: b.sdp_count("reject_busy") >= 10, "the listener to turn requests away")
    check_equal(len(b.sdp_sockets()), 1 + 3, "the listener and what it holds")
    for sock in waiting:
        sock.close()
    listener.close()
    await_no_connections(a, b)

    listener = listen(b)
    a.sdp_tune(max_connections=2, send_buffer=100 * KIB, receive_buffer=200 * KIB)
    pairs = [join(a, listener) for _ in range(2)]
    check_equal([pairs[0][0].get(option) for option in ("SO_SNDBUF", "SO_RCVBUF")], [100 * KIB, 200 * KIB], "buffers")
    with fails_with(errno.ENOBUFS):
        join(a, listener)
    own_listener, late = listen(a), b.stream().blocking(False)
    late.connect_ex(own_listener.getsockname())
    wait_for(lambda: a.sdp_count("reject_busy"), "a request beyond max_connections")
    check_equal(late.events(), "", "a connect that is kept waiting")
    for end in pairs.pop():
        end.close()
    late.await_event("OUT")
    check_equal(late.error(), None, "the connect that waited")

    a.sdp_tune(max_connections=100, close_stall_ms=300)
    left, right = connect(a, b, **SMALL_BUFFERS)
    written, _ = fill_both(a, b, (left, left), 8 * KIB)
    left.close()
    wait_for(lambda: a.sdp_count("drop_close_timeout"), "a closed socket to give up")
    with fails_with(errno.ECONNRESET):
        right.read_all(written)
    for setting in os.listdir(sdp.SYSCTLS):
        with during(setting), fails_with(errno.EINVAL):
            a.sdp_tune(**{setting: -1})


@test(**APART)
def unread_data_counts_as_a_connection(a: Host, b: Host) -> None:
    """A peer could otherwise fill any number of sockets, and end their connections."""
    listener = listen(b)
    a.sdp_tune(max_connections=1)
    left, right = join(a, listener)
    right.write_all(1000)
    wait_for(lambda: left.unread() == 1000, "the bytes to arrive")
    right.abort()
    wait_for(lambda: a.rdma_resources()[f"{a.device} qp"] == b.rdma_resources()[f"{b.device} qp"] == (a.link == "rxe"),
             "the queue pairs to be destroyed")
    with fails_with(errno.ENOBUFS):
        join(a, listener)
    left.close()
    fresh = a.stream()
    wait_for(lambda: fresh.connect_ex(listener.getsockname()) == 0, "the closed socket to stop counting")


@test(needs=["sdp"], tags=["sample-rxe"])
def many_connections(a: Host, b: Host) -> None:
    listener, count = listen(b), rounds(20)
    pairs = [join(a, listener) for _ in range(count)]
    for ends in pairs:
        ping_pong(*ends)
    for number, ends in enumerate(pairs):
        ends[number % 2].close()
        check_equal(ends[1 - number % 2].read(1), 0, "the end of the stream")
        ends[1 - number % 2].close()
    await_no_connections(a, b)
    check_equal((drops(a), drops(b)), ({}, {}), "drops")


def traced(host: Host) -> set[str]:
    text = system.read(f"{TRACEFS}/trace")
    return {event for event in EVENTS if f" {event}: " in text}


@test(**APART)
def observing(a: Host, b: Host) -> None:
    a.call(start_tracing)
    listener = listen(a, "0.0.0.0", backlog=5)
    port = listener.port()
    right = b.stream().connect_to((a.address, port))
    listener.await_event("IN")
    netns = a.run("stat -Lc %i /proc/self/ns/net").strip()
    expected = {"local": f"0.0.0.0:{port}", "remote": "none", "state": "listen", "backlog": "1/5", "netns": netns}
    check(expected in a.sdp_sockets(), f"no line for the listener: {a.sdp_sockets()}")
    left, bystanders = listener.accept_one(), connect(a, b)
    ping_pong(left, right)
    right.send(b"unread!", socket.MSG_OOB)
    left.await_event("PRI")
    check_equal((b.sdp_count("tx_urgent"), a.sdp_count("rx_urgent")), (1, 1), "urgent bytes")
    line = line_of(a, left)
    expected = {"local": f"{a.address}:{port}", "remote": f"{b.address}:{right.port()}", "state": "established",
                "device": a.device, "recv_queue": "7", "sent": "100", "orphan": "0", "last_drop": "none"}
    check_equal({key: line[key] for key in expected}, expected, "the line")
    check(0 < int(line["credits"]) <= 16 and 0 < int(line["posted"]) <= 16, f"{line}")
    check(f" lqpn {line['qp']} " in a.run(f"rdma resource show qp link {a.device}/1"), f"no QP {line['qp']}")
    left.shutdown(socket.SHUT_WR)
    right.await_event("RDHUP")
    check_equal((line_of(a, left)["state"], line_of(b, right)["state"]), ("fin_wait", "close_wait"), "states")

    for order in "everything", "-1", "x" * 5000:
        with during(order[:20]), fails_with(errno.EINVAL):
            a.sdp_reset(order)
    with fails_with(errno.ENOENT):
        a.sdp_reset(999999)
    check(not a.modes(sdp.DEBUGFS)["reset"] & 0o022, "others than root may reset connections")
    a.sdp_reset(line["id"])
    for end in left, right:
        end.await_event("ERR")
    check_equal(left.error(), "ECONNABORTED", "the error after a reset")
    ping_pong(*bystanders)
    with fails_with(errno.ECONNREFUSED):
        a.stream().connect((b.address, 9))
    wait_for(lambda: drops(a) == {"reset": 1, "rejected": 1}, "both drops to be counted")
    check_equal((b.sdp_count("drop_peer_"), b.sdp_count("reject_no_listener") <= 1), (1, True), "b's counters")
    check_equal(a.call(traced), EVENTS, "the events that fired")


def start_tracing(host: Host) -> None:
    system.mount_once("tracefs", TRACEFS)
    with open(f"{TRACEFS}/trace", "w"):
        host.change(f"{TRACEFS}/events/sdp/enable", 1)


@test(needs=["sdp"], tags=["sample-siw"])
def beside_rds(a: Host, b: Host) -> None:
    """On one device, and neither notices the other's resets or unloading."""
    messages, stream = traffic.Traffic(a, b, pause=0.05), Duplex(*connect(a, b, **SMALL_BUFFERS))
    a.reset()
    messages.advance()
    stream.advance()
    moved, reconnects = stream.finish(), a.reconnects()
    for host in one_for_each_kernel(a, b):
        host.sdp_unload()
    messages.advance()
    for host in one_for_each_kernel(a, b):
        host.sdp_load()
    stream = Duplex(*connect(a, b, **SMALL_BUFFERS))
    stream.advance()
    check_equal(a.reconnects(), reconnects, "RDS's reconnects")
    figures(rds_messages=messages.finish(), sdp_bytes=moved + stream.finish())

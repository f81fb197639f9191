# SPDX-License-Identifier: GPL-2.0
"""A TCP connection outlives the RDMA connection that carries its bytes."""
import errno
import random
import socket
import time

from lib import moving, sdp, system
from lib.checks import PATIENCE, check, check_equal, fails_with, figures, rounds, wait_for
from lib.failing_allocations import ALLOCATORS, Injector, failing
from lib.host import Host, one_for_each_kernel
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.registry import test
from lib.stream import Blocked, Stream
from lib.stream_traffic import Duplex, await_no_connections, ping_pong
from lib.uapi import KIB, MIB

# Short queues keep each reader close behind its writer.
SMALL = {"SO_SNDBUF": 128 * KIB, "SO_RCVBUF": 128 * KIB}
SIDES = [KsftNamedVariant("client", 0), KsftNamedVariant("server", 1)]


def busy_pair(a: Host, b: Host) -> tuple[Duplex, Stream, Stream]:
    left, right = moving.moved_pair(a, b, **SMALL)
    traffic = Duplex(left, right, writes=moving.WRITES)
    traffic.advance()
    return traffic, left, right


@test(needs=["sdp"], tags=["sample-rxe", "sample-siw"])
def at_random(a: Host, b: Host) -> None:
    rng = random.Random(1)
    traffic, left, right = busy_pair(a, b)
    for _ in range(rounds(20)):
        if rng.random() < 0.7:
            moving.await_rdma(left, right)
        time.sleep(rng.uniform(0, 0.05))
        rng.choice((a, b)).sdp_return()
    moving.await_rdma(left, right)
    figures(moves=left.status().moves, bytes=traffic.finish())
    await_no_connections(a, b)


@test(needs=["sdp", "regions"], tags=["sample-rxe", "sample-siw"])
def under_zero_copy(a: Host, b: Host) -> None:
    """The writer cannot know how much of its buffer the reader has had."""
    rng = random.Random(2)
    for host in a, b:
        host.sdp_tune(zero_copy_threshold=256 * KIB, zero_copy_wait_ms=PATIENCE * 1000)
    left, right = moving.moved_pair(a, b, **SMALL)
    for end in left, right:
        end.limit_waits(0)
    traffic = Duplex(left, right, writes=(MIB, 300 * KIB), reads=(MIB, 70 * KIB))
    for _ in range(rounds(10)):
        before = a.sdp_count("tx_zero_copy_bytes")
        wait_for(lambda: a.sdp_count("tx_zero_copy_bytes") > before, "zero copy")
        time.sleep(rng.uniform(0, 0.03))
        rng.choice((a, b)).sdp_return()
    traffic.finish()


@test(needs=["sdp", "regions"])
def zero_copy_behind_unsent_bytes(a: Host, b: Host) -> None:
    """Its bytes must follow those in the send buffer."""
    a.sdp_tune(zero_copy_threshold=256 * KIB, zero_copy_wait_ms=PATIENCE * 1000)
    left, right = moving.moved_pair(a, b, SO_RCVBUF=32 * KIB)
    left.limit_waits(0)
    left.write_all(*[10_001] * 30)
    writer = left.call(Blocked, "write", 300 * KIB)
    wait_for(a.pinned_pages, "the write to lend its pages")
    a.sdp_return()
    writer.result()
    check(left.unsent() > 300 * KIB, f"SIOCOUTQ says {left.unsent()}")
    right.read_all(left.totals()[0])


def events_straight_after_a_return(sock: Stream) -> str:
    with system.real_time():
        system.write(f"{sdp.DEBUGFS}/return", "all")
        return sock.events()


def write_straight_after_a_shutdown(left: Stream, right: Stream) -> None:
    with system.real_time():
        right.shutdown(socket.SHUT_RDWR)
        left.write(10)


@test(needs=["sdp"])
def bytes_after_a_shutdown_reset(a: Host) -> None:
    """Although they arrive before TCP has been told that nothing more will be read."""
    left, right = moving.moved_pair(a, a, TCP_NODELAY=1)
    ping_pong(left, right)
    left.call(write_straight_after_a_shutdown, right)
    for end in left, right:
        end.await_event("ERR")
    check_equal((left.error(), right.error(), right.unread()), ("EPIPE", "ECONNRESET", 0), "errors, and bytes to read")


@test(needs=["sdp"])
def empty_buffer_stays_writable(a: Host, b: Host) -> None:
    left, _ = moving.moved_pair(a, b)
    check_equal(left.call(events_straight_after_a_return), "OUT", "the events")


@test(needs=["sdp"])
def full_buffer_stays_full(a: Host, b: Host) -> None:
    """TCP adds to an unsent segment without a look at its limits."""
    left, _ = moving.moved_pair(a, b, SO_RCVBUF=32 * KIB)
    left.set(SO_SNDBUF=200 * KIB)
    left.write_all(*[10_001] * 30)
    left.set(SO_SNDBUF=16 * KIB)
    a.sdp_return()
    wait_for(lambda: left.status().returns, "the return")
    with fails_with(errno.EAGAIN):
        left.write(1, socket.MSG_DONTWAIT)


@test(needs=["sdp"])
@ksft_variants(SIDES)
def device_removed(a: Host, b: Host, side: int) -> None:
    traffic, left, right = busy_pair(a, b)
    host = (a, b)[side]
    for each in a, b:
        each.sdp_tune(connect_timeout_ms=2000)
    host.delete_device()
    moving.await_tcp(left, right)
    traffic.advance()
    host.add_device()
    moving.await_rdma(left, right)
    traffic.finish()


@test(needs=["sdp", "nftables"])
def path_stalls(a: Host, b: Host) -> None:
    traffic, left, right = busy_pair(a, b)
    for host in a, b:
        host.sdp_tune(connect_timeout_ms=2000)
    with moving.rdma_blocked(a, b):
        start = time.monotonic()
        moving.await_tcp(left, right)
        returned = time.monotonic()
        traffic.advance()
        figures(noticed_s=returned - start, moving_again_s=time.monotonic() - start)
    moving.await_rdma(left, right)
    traffic.finish()


@test(needs=["sdp", "nftables"])
def idle_peer_is_not_told(a: Host, b: Host) -> None:
    """One end returns, and nothing of that reaches the other. Its next write must not be lost."""
    moving.move_at_once(a, b)
    left, right = moving.join(a, moving.listen(b))
    wait_for(lambda: right.write(1) and left.read(1) and left.status().received, "one direction to move")
    with moving.rdma_blocked(a, b):
        a.sdp_return(moving.id_of(a, left))
        right.write_all(10_000)
        left.read_all(10_000)


@test(needs=["sdp", "rxe"])
def mtu_lowered(a: Host, b: Host) -> None:
    traffic, left, right = busy_pair(a, b)
    returns = left.status().returns
    for host in a, b:
        host.change(f"/sys/class/net/{host.netdev}/mtu", 1300)
    wait_for(lambda: left.status().returns > returns, "the return")
    traffic.advance()
    moving.await_rdma(left, right)
    traffic.finish()


@test(needs=["sdp"])
def memory_is_short(a: Host, b: Host) -> None:
    traffic, left, right = busy_pair(a, b)
    a.sdp_return()
    limit = a.read(f"{sdp.SYSCTLS}/max_memory")
    # Enough for a connection, and not for its traffic.
    a.sdp_tune(max_memory=80 * KIB)
    wait_for(lambda: a.sdp_count("stay_limit"), "the limit to be met")
    traffic.advance()
    a.sdp_tune(max_memory=limit)
    moving.await_rdma(left, right)
    traffic.finish()


@test(needs=["sdp", "failslab"], seconds=300)
@ksft_variants(ALLOCATORS)
def allocations_fail(a: Host, b: Host, allocator: str) -> None:
    traffic, left, right = busy_pair(a, b)
    injector = a.call(Injector, allocator, "sdp")
    for _ in range(4):
        moving.await_rdma(left, right)
        with failing(injector, "sdp", 30, 40):
            time.sleep(0.2)
            a.sdp_return()
            time.sleep(0.2)
        traffic.advance()
    check(injector.failures(), "no allocation has failed")
    traffic.finish()


@test(needs=["sdp"], tags=["sample-rxe"])
def operator_resets(a: Host, b: Host) -> None:
    left, right = moving.moved_pair(a, b)
    a.sdp_tune(move_after_bytes=1 << 30)
    unmoved = moving.join(a, moving.listen(b))
    right.write_all(10)
    left.await_event("IN")
    a.run(f"rdsctl reset --sdp {moving.id_of(a, left)}")
    left.read_all(10)
    with fails_with(errno.ECONNABORTED):
        left.read(1)
    with fails_with(errno.ECONNRESET):
        right.read(1)
    a.run("rdsctl reset --sdp all")
    unmoved[0].write_all(1)
    unmoved[1].read_all(1)


@test(needs=["sdp", "nftables"])
def closed_socket_does_not_wait_for_ever(a: Host, b: Host) -> None:
    """It waits for the peer's bytes to come back to TCP, and the peer does not know that they must."""
    moving.move_at_once(a, b)
    a.sdp_tune(close_timeout_ms=300)
    left, right = moving.join(a, moving.listen(b))
    wait_for(lambda: right.write(1) and left.read(1) and left.status().received, "one direction to move")
    wait_for(lambda: not right.unsent(), "the acknowledgement")
    port = left.port()
    with moving.rdma_blocked(a, b):
        left.close()
        check_equal(right.read(1), 0, "the end of the stream")
        wait_for(lambda: not any(line["local"].endswith(f":{port}") for line in a.sdp_sockets("tcp")), "it to go")


@test(needs=["sdp", "nftables"])
def silent_host_is_remembered(a: Host, b: Host) -> None:
    moving.move_at_once(*one_for_each_kernel(a, b))
    a.sdp_tune(connect_timeout_ms=1000)
    listener = moving.listen(b)
    with moving.rdma_blocked(a, b):
        start = time.monotonic()
        first = moving.join(a, listener)
        first[0].write_all(1)
        first[1].read_all(1)
        check(time.monotonic() - start < PATIENCE / 2, "the program has waited")
        moving.await_why(first[0], "no_answer")
    moving.await_why(moving.join(a, listener)[0], "no_answer")
    check_equal(a.sdp_count("drop_connect_timeout"), 1, "offers that have been made")
    a.sdp_tune(silent_host_ms=0)
    moving.move(*moving.join(a, listener))

# SPDX-License-Identifier: GPL-2.0
"""Traffic that starts again after a pause or a shortage must not wait for a timer.

The testbed fails any test after which a tick has had to move traffic on, so most of these only provoke that.
"""
import time

from lib.checks import check, during, figures, wait_for
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.operations import Target
from lib.registry import test
from lib.traffic import Flow, connect, ping_pong
from lib.uapi import KIB, MIB, USE_ONCE, WRITE

# After two ticks without data the receive window is at its smallest, and a burst doubles it as the credits run out.
BURSTS = [(0, 2, MIB), (1.2, 3, 300 * KIB), (0.3, 8, 70000), (1.6, 1, 200 * KIB), (0.6, 130, 9000), (1.2, 4, MIB),
          (2.3, 300, 2 * KIB), (1.2, 30, 33 * KIB)]


@test(ours="any")
@ksft_variants([
    KsftNamedVariant("default", {}),
    KsftNamedVariant("small_fragments", {"extension_mask": 0x0f}),
    KsftNamedVariant("fixed_window", {"extensions": 0, "flow_control": 1, "max_recv_wr": 8}),
])
def after_pauses(a, b, sysctls):
    for host in a, b:
        if host.ours:
            host.tune(**sysctls)
    left, right = connect(a, b)
    for pause, count, size in BURSTS:
        with during(f"{count} messages of {size} bytes after {pause} s"):
            time.sleep(pause)
            Flow(left, right, [size], count).finish()


@test(ours="b", needs=["two guests"])
def memory_freed_by_another_connection(a, b):
    """One connection is stopped at the cap and has no reader. Reading on the other makes room for it."""
    b.tune(max_recv_allocation=8 * MIB // (4 * KIB), max_recv_wr=16)
    hoarding, stopped, beside = connect(a, b), connect(a, b, tos=1, send_buffer=8 * MIB), connect(a, b, tos=1)
    before = b.count("recv_queued")
    hoard = Flow(*hoarding, [64 * KIB], 80, reading=False)
    wait_for(lambda: b.count("recv_queued") - before > 80, "the first connection's messages")
    unread = Flow(*stopped, [64 * KIB], 64, reading=False)
    unread.sender.result()
    wait_for(lambda: b.count("ib_rx_alloc_limit"), "the cap to be reached")
    # Lets the last buffers be used, and the windows shrink, which frees memory too.
    time.sleep(2)
    check(b.count("recv_queued") - before < 80 + 64, "the cap did not stop the second connection")
    hoard.start_reading()
    hoard.finish()
    ping_pong(*beside)
    unread.start_reading()
    unread.finish()


def time_flush_after_use(sock):
    sock.expect(b"moved")
    start = time.monotonic()
    sock.free_mr(0)
    return (time.monotonic() - start) * 1000


@test(ours="ab", needs=["icount", "one guest"])
def flush_after_use_once(a, b):
    """A used key is invalidated by an unsignaled work request, which a timer of 10 ms reaps unless a task waits."""
    target, times = Target(a, b, 4 * KIB), []
    for _ in range(9):
        target.register(flags=USE_ONCE)
        flush = target.owner.start(time_flush_after_use)
        time.sleep(0.05)
        target.user.call(write_and_sleep, target.owner.name, target.cookie, target.local.address)
        times.append(flush.result())
    figures(slowest_flush_ms=max(times))
    check(sorted(times)[len(times) // 2] < 5, f"flushing took {times} ms")


def write_and_sleep(sock, to, cookie, address):
    """Sleeping leaves the one processor to the owner."""
    sock.rdma(to, WRITE, cookie, [(address, 4 * KIB)], data=b"moved")
    time.sleep(0.05)

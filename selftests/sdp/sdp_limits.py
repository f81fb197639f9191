# SPDX-License-Identifier: GPL-2.0
"""SDP's memory has a true bound and an owner, and no user can take what the others need."""
import array
import contextlib
import ctypes
import errno
import itertools
import mmap
import os
import resource
import signal
import time
from collections.abc import Iterator

from lib import system, undo
from lib.checks import PATIENCE, check, check_equal, fails_with, figures, rounds, wait_for
from lib.children import in_child, kill
from lib.host import Host
from lib.limits import OTHER_USER, USER, as_user, fields, kernel_memory
from lib.registry import test
from lib.stream import Stream
from lib.stream_traffic import (ENDLESS_MS, ZERO_COPY, CounterDelta, Duplex, connect, drops, join, line_of, listen,
                                ping_pong)
from lib.uapi import KIB, MIB, PAGE

SDP = {"needs": ["sdp"]}
CGROUPS = "/sys/fs/cgroup"
FIRST_SIZE = "4112"
# What docs/operate.md allows a connection beside its buffers.
CONNECTION = 128 * KIB
MADV_DONTNEED_LOCKED = 24
Pair = tuple[Stream, Stream]


def fill_all(pairs: list[Pair]) -> None:
    """Nobody reads."""
    def is_stuck() -> bool:
        before = [end.sent for ends in pairs for end in ends]
        time.sleep(0.2)
        return [end.fill(64 * KIB) for ends in pairs for end in ends] == before
    for ends in pairs:
        for _ in range(3):
            for end in ends:
                end.fill(64 * KIB)
    wait_for(is_stuck, "the buffers to fill", 3 * PATIENCE)


def fill_the_writable(pairs: list[Pair]) -> int:
    """Returns how many there were. At any time, a socket's timer can give unused memory back for others."""
    writable = [end for ends in pairs for end in ends if "OUT" in end.events()]
    for end in writable:
        before = end.sent
        check(end.fill(64 * KIB) > before, "a writer that must wait is writable")
    return len(writable)


def read_everything(pairs: list[Pair]) -> None:
    for ends in pairs:
        for source, sink in ends, ends[::-1]:
            sink.read_all(source.sent - sink.received)


def fill_to_the_bound(a: Host) -> None:
    bound, count = 4 * MIB, rounds(12) + 2
    a.sdp_tune(max_memory=bound)
    with as_user(USER):
        listener = listen(a)
        pairs = [join(a, listener) for _ in range(count)]
    before = kernel_memory()
    fill_all(pairs)
    wait_for(lambda: not fill_the_writable(pairs), "every writer to be told to wait")
    taken, written = kernel_memory() - before, sum(end.sent for ends in pairs for end in ends)
    figures(kernel_mib=taken / MIB, written_mib=written / MIB)
    check(bound / 2 < written <= 2 * bound, f"{written} bytes were taken")
    # KASAN's quarantine keeps what has been freed.
    check(taken <= 2 * bound + MIB or os.environ.get("KERNEL") == "debug", f"the kernel has grown by {taken} bytes")
    waiting = pairs[-1][1].set(SO_RCVLOWAT=512 * KIB)
    check("IN" in waiting.events(), "a reader waits for more than there is memory for")
    for user in OTHER_USER, 0:
        with as_user(user):
            Duplex(*connect(a, a), 10).finish()
    read_everything(pairs)
    check_equal(drops(a), {}, "drops")


@test(**SDP, tags=["sample-rxe"])
def bound(a: Host) -> None:
    """At the bound writers wait and lose nothing, while another user and root are served."""
    a.call(fill_to_the_bound)


def stream_without_spare_memory(a: Host) -> None:
    a.sdp_tune(zero_copy_threshold=0)
    ends = connect(a, a, TCP_NODELAY=1)
    a.sdp_tune(max_memory=0)
    Duplex(*ends, 60, [200] * 25 + [1, 100 * KIB, 5000]).finish()
    check(a.sdp_count("memory_limited"), "no memory was refused")
    with fails_with(errno.ENOBUFS):
        connect(a, a)


@test(**SDP)
def no_spare_memory(a: Host) -> None:
    """What a connection has from the start keeps it moving."""
    a.call(stream_without_spare_memory)


def fill_a_cgroup(a: Host) -> None:
    limit, group = 24 * MIB, f"{CGROUPS}/sdp-limits"
    listener = listen(a)
    system.write(f"{CGROUPS}/cgroup.subtree_control", "+memory")
    os.mkdir(group)
    undo.later(os.rmdir, group)
    system.write(f"{group}/memory.max", limit)
    # Only the sockets are made in the cgroup, so that it holds nothing of Python's.
    system.write(f"{group}/cgroup.procs", 0)
    pairs = [join(a, listener) for _ in range(rounds(6) + 2)]
    system.write(f"{CGROUPS}/cgroup.procs", 0)

    def charged() -> int:
        return fields(f"{group}/memory.stat")["sock"]
    wait_for(lambda: charged() >= 2 * len(pairs) * CONNECTION, "both ends to be charged")
    fill_all(pairs)
    written = sum(end.sent for ends in pairs for end in ends)
    wait_for(lambda: charged() >= written, "the buffers to be charged")
    check(limit / 4 < written and charged() <= limit * 3 / 4, f"{charged()} bytes are charged for {written}")
    read_everything(pairs)
    wait_for(lambda: charged() <= 2 * len(pairs) * 2 * CONNECTION, "idle connections to give back their memory")
    for ends in pairs:
        for end in ends:
            end.close()
    wait_for(lambda: charged() == 0, "the charge to end")
    check_equal(fields(f"{group}/memory.events")["oom"], 0, "calls of the OOM killer")


@test(needs=["sdp", "cgroups"], tags=["sample-rxe"])
def cgroup(a: Host) -> None:
    """An accepted socket is charged to whoever accepts it."""
    a.call(fill_a_cgroup)


def take_connections(a: Host) -> None:
    a.sdp_tune(max_connections=32)
    listener, held, shares = listen(a, backlog=64), [], []
    for user in USER, OTHER_USER:
        with as_user(user), fails_with(errno.ENOBUFS):
            before = len(held)
            while len(held) <= 32:
                # Nothing answers there, so each holds its place and makes no QP.
                held.append(a.stream().blocking(False))
                if (error := held[-1].connect_ex((a.absent_neighbour(), 9))) != errno.EINPROGRESS:
                    raise OSError(error, "connect")
        shares.append(len(held) - before - 1)
        if user == USER:
            ping_pong(*(ends := join(a, listener)))
            for end in ends:
                end.abort()
            wait_for(lambda: all(line["state"] in ("listen", "connecting") for line in a.sdp_sockets()), "the end")
    check(shares[0] == 28 and 0 < shares[1] < 4, f"the two users got {shares} of 32 connections")
    check_equal(a.stream().blocking(False).connect_ex((a.absent_neighbour(), 9)), errno.EINPROGRESS, "root's connect")


@test(**SDP)
def connections_of_one_user(a: Host) -> None:
    # An attempt must not fail for want of a neighbour while it is counted on.
    a.run(f"ip neighbour replace {a.absent_neighbour()} lladdr 02:00:00:00:00:77 dev {a.netdev}")
    a.run_afterwards(f"ip neighbour delete {a.absent_neighbour()} dev {a.netdev}")
    # A guest that holds both ends has no route to the rest of their link.
    a.run(f"ip route add {a.absent_neighbour()} dev {a.netdev}")
    a.run_afterwards(f"ip route delete {a.absent_neighbour()} dev {a.netdev}")
    a.call(take_connections)


def close_many_at_once(a: Host) -> None:
    listener = listen(a)
    pairs = [join(a, listener) for _ in range(rounds(250))]
    holder = in_child(signal.pause)
    for ends in pairs:
        for end in ends:
            end.close()
    start = time.monotonic()
    kill(holder)
    wait_for(lambda: len(a.sdp_sockets()) == 1, "the connections to end")
    check(time.monotonic() - start < PATIENCE, "closing has stalled the host")


@test(needs=["sdp", "rxe"], seconds=300)
def many_closed_at_once(a: Host) -> None:
    """rxe spins while it resets a QP."""
    a.call(close_many_at_once)


@test(needs=["sdp", "large receives"])
def idle_connections_shrink(a: Host, b: Host) -> None:
    """And grow again."""
    a.sdp_tune(zero_copy_threshold=0)
    left, right = connect(a, b)
    for _ in range(2):
        a.sdp_tune(shrink_after_ms=ENDLESS_MS)
        delta, reader = CounterDelta(b), right.start(Stream.read_all, 600 * KIB)
        left.write_all(*[60 * KIB] * 10)
        reader.result(PATIENCE)
        check(int(line_of(b, right)["recv_size"]) > 32 * KIB, "the buffers did not grow")
        a.sdp_tune(shrink_after_ms=1)
        wait_for(lambda: all(int(line_of(host, end)["memory"]) <= 112 * KIB + 2 * PAGE
                             for host, end in ((a, left), (b, right))), "both ends to give back their memory")
        check_equal((line_of(b, right)["recv_size"], delta["resizes"], delta["shrinks"]), (FIRST_SIZE, 1, 1),
                    "the size, and how often it has grown and shrunk")
    ping_pong(left, right)
    check_equal((drops(a), drops(b)), ({}, {}), "drops")


def write_as_user(a: Host, limit: int) -> int:
    """Returns the bytes that were not copied."""
    left, right = connect(a, a)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    delta = CounterDelta(a)
    with as_user(USER):
        reader = right.start(Stream.read_all, 512 * KIB)
        left.write_all(512 * KIB)
        reader.result(PATIENCE)
    return delta["tx_zero_copy_bytes"]


@test(needs=["sdp", "regions"])
def copies_what_it_may_not_pin(a: Host) -> None:
    a.sdp_tune(**ZERO_COPY)
    check(a.call(write_as_user, 8 * MIB), "a user with room to pin had all copied")
    check_equal(a.call(write_as_user, 64 * KIB), 0, "bytes that were pinned past the limit")


def hold_every_fourth_page(memory: mmap.mmap) -> None:
    """Locks nearly all free pages into `memory`, and keeps only the first of each block of four."""
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    start, size = ctypes.addressof(ctypes.c_char.from_buffer(memory)), 0
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        pagemap.seek(start // PAGE * 8)
        frames = array.array("Q")
        while fields("/proc/meminfo")["MemFree"] * KIB > 10 * MIB:
            check_equal(system.libc.mlock(ctypes.c_void_p(start + size), ctypes.c_size_t(MIB)), 0, "mlock")
            frames.fromfile(pagemap, MIB // PAGE)
            size += MIB
    held = [index for index, frame in enumerate(frames) if frame % 4 == 0]
    for before, after in itertools.pairwise([-1, *held, len(frames)]):
        if after > before + 1:
            memory.madvise(MADV_DONTNEED_LOCKED, (before + 1) * PAGE, (after - before - 1) * PAGE)


@contextlib.contextmanager
def fragmented_memory(a: Host) -> Iterator[None]:
    """Leaves free blocks of two pages at most. rxe needs one for each packet, and fails the QP without it."""
    a.change("/proc/sys/vm/compact_unevictable_allowed", 0)
    # A CPU's own list of free pages is not in MemFree, and could hold tens of MiB in large blocks.
    a.change("/proc/sys/vm/percpu_pagelist_high_fraction", 10000)
    system.write("/proc/sys/vm/drop_caches", 3)
    size = fields("/proc/meminfo")["MemTotal"] * KIB
    with contextlib.ExitStack() as held:
        # Compaction moves others' pages into the first round's holes, and the second breaks the blocks that it frees.
        for _ in range(2):
            system.write("/proc/sys/vm/compact_memory", 1)
            hold_every_fourth_page(held.enter_context(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_NORESERVE)))
        yield


def large_blocks() -> int:
    """The free blocks of 32 KiB, or their worth in larger ones."""
    zones = [line.split()[4:] for line in system.read("/proc/buddyinfo").splitlines()]
    return sum(int(count) << order for zone in zones for order, count in enumerate(zone[3:]))


def stream_in_fragments(a: Host) -> None:
    a.sdp_tune(shrink_after_ms=ENDLESS_MS, send_buffer=8 * MIB, receive_buffer=8 * MIB)
    listener = listen(a)
    grown, fresh = ([join(a, listener) for _ in range(count)] for count in (3, 1))
    for left, right in grown:
        for _ in range(3):
            left.write_all(200 * KIB)
            right.read_all(200 * KIB)
        check(int(line_of(a, right)["recv_size"]) > 32 * KIB, "the buffers did not grow")
    with fragmented_memory(a):
        blocks = large_blocks()
        figures(free_mib=fields("/proc/meminfo")["MemFree"] / KIB, large_blocks=blocks)
        check(blocks * 32 * KIB < 24 * MIB, "memory is not fragmented enough to tell")
        for left, _ in grown + fresh:
            left.write_all(*[MIB] * 12)
        read_everything(grown + fresh)
    check_equal((fields("/proc/vmstat")["oom_kill"], drops(a)), (0, {}), "tasks killed, and drops")


@test(needs=["sdp", "little memory"], seconds=240)
def fragmented(a: Host) -> None:
    """Both a connection that has large buffers already, and one that asks for them."""
    a.call(stream_in_fragments)

# SPDX-License-Identifier: GPL-2.0
"""RDMA on memory that is mapped for DMA. With bounce buffers, the device sees only what has been synced."""
from lib import system, uapi
from lib.checks import check, check_equal, during, wait_for
from lib.host import Host
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.operations import Target
from lib.pattern import check_bytes, pattern
from lib.registry import test
from lib.traffic import connect, ping_pong
from lib.uapi import KIB, NOTIFY, PAGE, READ, SILENT, USE_ONCE, WRITE, Status

MAPPED = ["model", "regions"]
SIZE = 320 * KIB
# Offsets and lengths, within a page and across its edges. Bounce buffers come in units of 2 KiB.
RANGES = [(0, 1), (100, 2000), (2047, 2), (PAGE - 1, 1), (PAGE - 1, 2), (3000, PAGE), (1, 2 * PAGE + 1),
          (PAGE, 3 * PAGE), (2049, 70001), (PAGE - 7, 300 * KIB)]
TRACEFS = "/sys/kernel/tracing"
DMA_DEBUG = "/sys/kernel/debug/dma-api"


def beside(buffer, offset: int, length: int, seed: int) -> None:
    """Changes the bytes round a range, as a program that has lent only the range may."""
    buffer.write_unsynced(0, pattern(seed, offset))
    buffer.write_unsynced(offset + length, pattern(seed, buffer.size - offset - length, offset + length))


def expect_within(buffer, offset: int, length: int, seed: int, seed_beside: int) -> None:
    expected = bytearray(pattern(seed_beside, buffer.size))
    expected[offset:offset + length] = pattern(seed, length)
    check_bytes(buffer.read(0, buffer.size), expected, "the buffer")


@test(needs=MAPPED, tags=["sample-model"])
def any_offset_and_length(a: Host, b: Host) -> None:
    target = Target(a, b, SIZE)
    for number, ((offset, length), (local, _)) in enumerate(zip(RANGES, RANGES[3:] + RANGES[:3])):
        with during(f"{length} bytes at {offset}, from {local}"):
            seed = 10 * number
            target.register(offset, length)
            target.local.fill(local, length, seed)
            target.transfer(WRITE, [(local, length)])
            target.remote.expect_part(offset, length, seed)
            target.remote.fill(offset, length, seed + 1)
            target.local.call(beside, local, length, seed + 2)
            target.transfer(READ, [(local, length)])
            target.local.call(expect_within, local, length, seed + 1, seed + 2)


@test(ours="b", needs=MAPPED, tags=["sample-model"])
def neighbours_are_left_alone(a: Host, b: Host) -> None:
    target = Target(a, b, 4 * PAGE)
    for seed, (offset, length) in enumerate(RANGES[:7]):
        with during(f"{length} bytes at {offset}"):
            cookie = target.register(offset, length)
            target.remote.call(beside, offset, length, seed + 100)
            target.local.fill(0, length, seed)
            target.transfer(WRITE, [(0, length)])
            target.remote.call(expect_within, offset, length, seed, seed + 100)
            target.remote.call(beside, offset, length, seed + 200)
            target.owner.free_mr(cookie, uapi.INVALIDATE)
            target.remote.call(expect_within, offset, length, seed, seed + 200)


def free_and_reuse(sock, buffer, cookie: int, how: str) -> None:
    """In the owner's process, so that the buffer is written long before a worker could unmap it."""
    if how == "use_once":
        sock.expect(b"moved")
    else:
        sock.free_mr(cookie)
    buffer.write_unsynced(0, pattern(2, buffer.size))


@test(ours="b", needs=MAPPED, tags=["sample-model"])
@ksft_variants([KsftNamedVariant("free", "free"), KsftNamedVariant("use_once", "use_once")])
def freed_buffer_is_left_alone(a: Host, b: Host, how: str) -> None:
    target = Target(a, b, 3 * PAGE)
    pinned = b.pinned_pages()
    target.local.fill(0, 3 * PAGE, 1)
    for _ in range(10):
        cookie = target.register(flags=USE_ONCE if how == "use_once" else 0)
        if how == "free":
            target.transfer(WRITE, [(0, 3 * PAGE)])
        reuser = target.owner.start(free_and_reuse, target.remote, cookie, how)
        if how == "use_once":
            target.start(WRITE, [(0, 3 * PAGE)], data=b"moved")
        reuser.result()
        wait_for(lambda: b.pinned_pages() == pinned, "the pages to be unpinned")
        target.remote.expect((0, 3 * PAGE, 2))


@test(ours="a", needs=MAPPED, adds_connections=True)
@ksft_variants([KsftNamedVariant("before_the_free", False), KsftNamedVariant("before_a_late_free", True)])
def owners_writes_are_kept(a: Host, b: Host, is_late: bool) -> None:
    """The core frees a region only when the last message with its cookie goes, which here is at the close."""
    owner, buffer = connect(a, b)[0], a.buffer(3 * PAGE)
    pinned = a.pinned_pages()
    cookie = owner.get_mr(buffer.address, buffer.size)
    if is_late:
        owner.send_cookie((a.absent_neighbour(), 4000), cookie)
        owner.free_mr(cookie)
    buffer.write_unsynced(0, pattern(1, buffer.size))
    owner.close()
    wait_for(lambda: a.pinned_pages() == pinned, "the pages to be unpinned")
    buffer.expect((0, buffer.size, 1))


@test(ours="ab", needs=MAPPED, tags=["sample-model"])
def silent_write_shows_once_freed(a: Host, b: Host) -> None:
    target = Target(a, b, 2 * PAGE)
    cookie = target.register(100, 5000)
    target.local.fill(0, 5000, 1)
    target.start(WRITE | SILENT | NOTIFY, [(0, 5000)])
    check_equal(target.user.status(), Status.SUCCESS, "status")
    ping_pong(target.user, target.owner)
    target.owner.free_mr(cookie)
    target.remote.expect((100, 5000, 1))


@test(ours="ab", needs=[*MAPPED, "atomics"], tags=["sample-model"])
def atomics_at_any_offset(a: Host, b: Host) -> None:
    target = Target(a, b, 2 * PAGE)
    for offset, local in (8, 0), (2040, 2056), (PAGE - 8, PAGE - 8), (PAGE + 24, 104):
        with during(f"the word at {offset}, into {local}"):
            target.remote.clear()
            target.local.fill(0, 2 * PAGE, offset)
            target.remote.set_word(offset, 40)
            cookie = target.register(offset, 8)
            target.user.atomic(target.owner.name, uapi.CMSG_FADD, cookie, target.local.address + local, [2],
                               flags=NOTIFY | SILENT)
            check_equal(target.user.status(), Status.SUCCESS, "status")
            ping_pong(target.user, target.owner)
            target.owner.free_mr(cookie)
            check_equal((target.local.word(local), target.remote.word(offset)), (40, 42), "the two words")
            target.local.expect_part(0, local, offset)
            target.local.expect_part(local + 8, 2 * PAGE - local - 8, offset, local + 8)


@test(ours="b", needs=MAPPED)
def written_before_the_connection(a: Host, b: Host) -> None:
    """The cookie is sent, which syncs the buffer, while its REG_MR still waits for a QP."""
    target = Target(a, b, 3 * PAGE, connects=False)
    target.cookie = target.owner.get_mr(target.remote.address + 5, 2 * PAGE)
    target.remote.write_unsynced(5, pattern(1, 2 * PAGE))
    target.owner.send_cookie(target.user.name, target.cookie)
    target.user.expect(b"")
    target.transfer(READ, [(0, 2 * PAGE)])
    target.local.expect((0, 2 * PAGE, 1))


def trace_mappings(host: Host) -> None:
    system.mount_once("tracefs", TRACEFS)
    with open(f"{TRACEFS}/trace", "w"):
        for event in "dma_map_phys", "dma_map_sg":
            host.change(f"{TRACEFS}/events/dma/{event}/enable", 1)


@test(ours="ab", needs=[*MAPPED, "one guest", "stock kernel"])
def mapped_by_lists(a: Host, b: Host) -> None:
    """Behind an IOMMU, each unmapping can cost a flush of its TLB."""
    target, pages = Target(a, b, 400 * KIB), 400 * KIB // PAGE
    a.call(trace_mappings)
    target.register()
    target.round_trip(400 * KIB, 1)
    mappings = a.read(f"{TRACEFS}/trace").count(": dma_map_")
    check(3 <= mappings < pages // 2, f"{mappings} mappings were made for three times {pages} pages")


@test(ours="ab", needs=["model", "lockdep", "one guest"])
def debug_checks_are_clean(a: Host, b: Host) -> None:
    """Of all that ran earlier in the boot. They turn themselves off if they run out of memory."""
    check_equal((a.read(f"{DMA_DEBUG}/disabled"), a.read(f"{DMA_DEBUG}/error_count")), ("N", "0"), "off, and errors")
    connect(a, b)
    check("_model" in a.read(f"{DMA_DEBUG}/dump"), "they have seen no mapping of the model's")

# SPDX-License-Identifier: GPL-2.0
"""Registering and freeing memory, and what a key gives access to. Host b owns the memory."""
import errno
import struct
import time

from lib import io_uring, relay, uapi
from lib.checks import check, check_equal, during, fails_with, figures, rounds, wait_for
from lib.children import in_child, succeeds
from lib.host import Host
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.operations import Target
from lib.registry import test
from lib.traffic import ping_pong, reset_and_wait
from lib.uapi import INVALIDATE, KIB, MIB, PAGE, READ, USE_ONCE, WRITE, Status

# More than the pool has wait queues.
TASKS = 80


@test(ours="b")
@ksft_variants([KsftNamedVariant("plain", False), KsftNamedVariant("for_dest", True)])
def get_mr(a, b, for_destination):
    target = Target(a, b, 64 * KIB + PAGE)
    for offset, length in (0, 1), (123, 8000), (PAGE - 1, 2), (5, 60000):
        with during(f"{length} bytes at {offset}"):
            cookie = target.owner.get_mr(target.remote.address + offset, length, 0, for_destination and a.address)
            target.owner.send_cookie(target.user.name, cookie)
            target.cookie = target.user.expect(b"").cookie
            target.round_trip(length, length, offset)
            target.owner.free_mr(cookie)


@test(ours="b")
def before_any_connection(a, b):
    """The key is handed out with no QP to register it on, and travels in a payload."""
    owner, user = b.socket(tos=0), a.socket()
    remote, local = b.buffer(20000), a.buffer(20000)
    cookie = owner.get_mr(remote.address, remote.size)
    owner.send(user.name, b"%d" % cookie)
    local.fill(0, local.size, 1)
    user.rdma(owner.name, WRITE | uapi.NOTIFY, int(user.receive().data), [(local.address, local.size)])
    check_equal(user.status(), Status.SUCCESS, "status")
    remote.expect((0, remote.size, 1))


@test(ours="ab")
def used_from_another_lane(a, b):
    target = Target(a, b, 20000)
    target.register()
    target.user = a.socket(tos=3)
    target.round_trip(20000, 1)


@test(ours="b")
def mapped_in_the_first_message(a, b):
    owner, user, remote, local = b.socket(), a.socket(), b.buffer(PAGE), a.buffer(PAGE)
    remote.fill(0, PAGE, 1)
    owner.send_mapping_patiently(user.name, remote.address, PAGE)
    user.rdma(owner.name, READ | uapi.NOTIFY, user.expect(b"").cookie, [(local.address, PAGE)])
    check_equal(user.status(), Status.SUCCESS, "status")
    local.expect((0, PAGE, 1))


@test(ours="ab", needs=["two guests"])
def mapped_for_a_peer_that_is_down(a, b):
    a.unload()
    owner, remote = b.socket(), b.buffer(20000)
    pinned = b.pinned_pages()
    try:
        owner.send_mapping((a.address, 9), remote.address, remote.size)
    except BlockingIOError:
        pass
    owner.close()
    wait_for(lambda: b.pinned_pages() == pinned, "the pages to be unpinned")
    a.load()
    mapped_in_the_first_message(a, b)


@test(ours="b")
def largest(a, b):
    """siw registers 256 pages at most, and rxe more than the core allows."""
    target = Target(a, b, MIB + 3 * PAGE)
    pinned = b.pinned_pages()
    tight = b.link == "siw" and 256 * PAGE <= MIB
    too_long = [(0, MIB + PAGE + 1)] + [(1, MIB), (0, MIB + 1)] * tight
    for offset, length in too_long:
        with during(f"{length} bytes at {offset}"), fails_with(errno.EMSGSIZE):
            target.owner.get_mr(target.remote.address + offset, length)
    check_equal(b.pinned_pages(), pinned, "pinned pages")
    for offset, length in (0, MIB), (1, MIB - tight):
        target.register(offset, length)
        target.round_trip(length, offset + 1, offset)


@test(ours="b")
def bad_arguments(a, b):
    target = Target(a, b, PAGE)
    for address, length, error in (target.remote.address, 0, errno.EINVAL), (PAGE, PAGE, errno.EFAULT):
        with fails_with(error):
            target.owner.get_mr(address, length)
    cookie = target.register()
    target.round_trip(PAGE, 1)
    target.owner.free_mr(cookie)
    with fails_with(errno.EINVAL):
        target.owner.free_mr(cookie)


@test(ours="b")
@ksft_variants([KsftNamedVariant("write", WRITE), KsftNamedVariant("read", READ)])
def only_the_registered_bytes(a, b, direction):
    offset, length = 1000, 5000
    target = Target(a, b, 3 * PAGE)
    source, sink = (target.local, target.remote) if direction == WRITE else (target.remote, target.local)
    source.fill(0, 3 * PAGE, 1)
    target.register(offset, length)
    for remote_offset, size in (-1, 1), (length, 1), (length - 1, 2), (-offset, 8), (2 * PAGE, 8):
        with during(f"{size} bytes at {remote_offset}"):
            target.refused(direction, [(0, size)], remote_offset)
            ping_pong(target.user, target.owner)
            sink.expect()
    target.round_trip(length, 2, offset)


@test(ours="ab", needs=["rxe"])
def refusal_is_not_overtaken(a: Host, b: Host) -> None:
    """The owner's NAK is held back, and its next packet is not. A DREQ that came first would hide the refusal."""
    target = Target(a, b, PAGE)
    target.register()
    for direction in (READ, WRITE) * 2:
        target.round_trip(PAGE, 1)
        b.run(f"tc qdisc add dev {b.netdev} root netem delay 100ms reorder 100% gap 2")
        try:
            target.refused(direction, [(0, 1)], PAGE)
            # Deleting it now would drop the CM's packets that it holds.
            b.run(f"tc qdisc change dev {b.netdev} root netem delay 0ms")
            ping_pong(target.user, target.owner)
        finally:
            b.run(f"tc qdisc del dev {b.netdev} root")


def check_dead(target):
    target.remote.clear()
    target.local.fill(0, 64, 9)
    target.refused(WRITE, [(0, 64)])
    ping_pong(target.user, target.owner)
    target.remote.expect()


@test(ours="b")
@ksft_variants([KsftNamedVariant("when_freed", 0, INVALIDATE), KsftNamedVariant("when_registered", INVALIDATE, 0)])
def invalidated(a, b, register_flags, free_flags):
    target = Target(a, b, 64 * KIB)
    for length in 4 * KIB, 64 * KIB:
        target.cookie = target.owner.get_mr(target.remote.address, length, register_flags)
        target.owner.send(target.user.name, b"ready")
        target.user.expect(b"ready")
        target.round_trip(length, 1)
        target.owner.free_mr(target.cookie, free_flags)
        check_dead(target)


def pinned_after_free(owner, address):
    """Returns how many more KiB are pinned just after RDS_FREE_MR than before RDS_GET_MR."""
    def pinned():
        with open("/proc/self/status", "rb", buffering=0) as status:
            return status.read().split(b"VmPin:")[1].split()[0]
    before = pinned()
    cookie = owner.get_mr(address, PAGE)
    check(pinned() != before, "VmPin does not count the region")
    owner.free_mr(cookie, INVALIDATE)
    return int(pinned()) - int(before)


@test(ours="b")
def unpinned_once_invalidated(a, b):
    """Unmapping writes to pages that have bounce buffers, so it must be over when their owner has them back."""
    target = Target(a, b, PAGE)
    for _ in range(rounds(20)):
        check_equal(target.owner.call(pinned_after_free, target.remote.address), 0, "KiB left pinned")


def send_and_invalidate(owner, to, cookie, sqe_flags):
    """Returns the seconds until RDS_FREE_MR was reported as done. Without `sqe_flags` it is a plain system call."""
    start = time.monotonic()
    owner.send(to, b"ahead")
    if sqe_flags is None:
        owner.free_mr(cookie, INVALIDATE)
        return time.monotonic() - start
    arguments = struct.pack("=QQ", cookie, INVALIDATE)
    return io_uring.setsockopt(owner.sock, uapi.SOL_RDS, uapi.FREE_MR, arguments, sqe_flags) - start


def check_free_waits(a, b, sqe_flags):
    """The LOCAL_INV completes behind a SEND, and so not before that has crossed the slowed link."""
    target = Target(a, b, PAGE)
    target.register()
    target.round_trip(PAGE, 1)
    relay.impair(delay_ms=1000)
    seconds = target.owner.call(send_and_invalidate, target.user.name, target.cookie, sqe_flags)
    relay.heal()
    check(seconds >= 1, f"RDS_FREE_MR was done after {seconds:.3f} s, before its LOCAL_INV could complete")
    target.user.expect(b"ahead")
    check_dead(target)


@test(ours="b", needs=["two guests", "relay", "rxe"])
def free_waits_for_invalidation(a, b):
    check_free_waits(a, b, None)


@test(ours="b", needs=["two guests", "relay", "rxe", "stock kernel"])
@ksft_variants([KsftNamedVariant("inline", 0), KsftNamedVariant("async", io_uring.IOSQE_ASYNC)])
def free_waits_through_io_uring(a, b, sqe_flags):
    check_free_waits(a, b, sqe_flags)


@test(ours="b")
@ksft_variants([
    KsftNamedVariant("free", "free"),
    KsftNamedVariant("flush", "flush"),
    KsftNamedVariant("close", "close"),
])
def dead_once_unpinned(a, b, how):
    target = Target(a, b, 64 * KIB)
    pinned = b.pinned_pages()
    holder = b.socket()
    target.cookie = holder.get_mr(target.remote.address, 64 * KIB)
    lent = pinned + 64 * KIB // PAGE
    check_equal(b.pinned_pages(), lent, "pinned pages")
    # The core syncs a region only for messages of the socket that has lent it.
    owner, target.owner = target.owner, holder
    ping_pong(holder, target.user)
    target.round_trip(64 * KIB, 1)
    target.owner = owner
    # In one guest they are in the same count.
    wait_for(lambda: b.pinned_pages() == lent, "the pages of the transfers to be unpinned")
    if how == "close":
        holder.close()
    else:
        holder.free_mr(target.cookie)
    if how == "flush":
        holder.free_mr(0)
        check_equal(b.pinned_pages(), pinned, "pinned pages after a flush")
    wait_for(lambda: b.pinned_pages() == pinned, "the pages to be unpinned")
    check_dead(target)


@test()
@ksft_variants([KsftNamedVariant("plain", 0), KsftNamedVariant("invalidate", INVALIDATE)])
def use_once(a, b, flags):
    target = Target(a, b, 20000)
    pinned = b.pinned_pages()
    target.register(flags=USE_ONCE | flags)
    target.local.fill(0, 20000, 1)
    target.transfer(WRITE, [(0, 20000)])
    target.remote.expect((0, 20000, 1))
    check(not target.owner.holds_mr(target.cookie), "the socket still holds a used key")
    # The C module leaves such a key alive until its pool is next flushed.
    if b.ours:
        wait_for(lambda: b.pinned_pages() <= pinned, "the pages to be unpinned")
        check_dead(target)


@test(ours="b")
def use_once_read(a, b):
    """The message that ends the key must not overtake the read."""
    target = Target(a, b, MIB // 2)
    for seed in range(rounds(4)):
        target.remote.fill(0, MIB // 2, seed)
        target.register(flags=USE_ONCE | INVALIDATE)
        target.transfer(READ | uapi.FENCE, [(0, MIB // 2)])
        target.local.expect((0, MIB // 2, seed))


@test(tags=["sample-siw"])
def same_buffer_again(a, b):
    target = Target(a, b, 24 * KIB)
    resets, count = b.reconnects(), rounds(25 if b.ours else 5)
    for seed in range(count):
        length = (4 * KIB, 24 * KIB)[seed % 2]
        cookie = target.register(0, length)
        target.round_trip(length, 2 * seed)
        target.owner.free_mr(cookie, INVALIDATE if seed % 3 else 0)
    if a.ours and b.ours:
        check_equal(b.reconnects(), resets, "reconnects")
    figures(registrations=count)


def time_registrations(sock, address, count):
    start = time.monotonic()
    for _ in range(count):
        sock.free_mr(sock.get_mr(address, PAGE), INVALIDATE)
    return 1000 * (time.monotonic() - start) / count


@test(ours="ab", needs=["icount", "one guest"])
def idle_link_serves_at_once(a, b):
    """Neither a registration nor an invalidation waits for traffic, or for the link's tick."""
    target = Target(a, b, PAGE)
    each_ms = target.owner.call(time_registrations, target.remote.address, 20)
    check(each_ms < 10, f"registering and freeing took {each_ms:.0f} ms")


def register_and_free(sock, address, count):
    held = sock.get_mr(address, PAGE)
    for _ in range(count):
        cookie = sock.get_mr_patiently(address, PAGE)
        check(cookie != held, "a key that the socket holds was issued again")
        sock.free_mr(cookie)


@test(ours="b")
def keys_are_not_reissued(a, b):
    """More registrations than the 8 bits of a key that its consumer can vary."""
    target = Target(a, b, PAGE)
    target.owner.call(register_and_free, target.remote.address, rounds(600))
    target.register()
    target.round_trip(PAGE, 1)


@test(ours="b")
def outlives_reconnects(a, b):
    target = Target(a, b, 20000)
    target.register()
    for seed in range(rounds(3)):
        reset_and_wait(b)
        ping_pong(target.owner, target.user)
        target.round_trip(20000, 2 * seed)


def register_in_many_tasks(b: Host) -> None:
    buffer = b.buffer(PAGE)

    def register_and_free() -> None:
        sock = b.socket()
        for number in range(rounds(20)):
            sock.free_mr(sock.get_mr_patiently(buffer.address, PAGE), INVALIDATE * (number % 2))
    children = []
    for number in range(TASKS):
        children.append(in_child(register_and_free))
        if number % 20 == 19:
            b.reset()
    check(all([succeeds(child) for child in children]), "a task has failed to register")


@test(ours="b", needs=["regions"])
def many_tasks_at_once(a: Host, b: Host) -> None:
    """Each is woken by its own REG_MR or LOCAL_INV, whether that completes or is flushed."""
    target = Target(a, b, PAGE)
    b.call(register_in_many_tasks)
    target.register()
    target.round_trip(PAGE, 1)

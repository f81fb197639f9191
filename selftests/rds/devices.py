# SPDX-License-Identifier: GPL-2.0
"""RDMA devices that leave and come back. Host a's does."""
import errno
import time

from lib import uapi
from lib.batches import Batches
from lib.checks import SLOWDOWN, check, check_equal, during, fails_with, figures, rounds, wait_for
from lib.operations import Target
from lib.registry import test
from lib.traffic import Flow, Traffic, connect, exchange, ping_pong
from lib.uapi import KIB, PAGE, Status

APART = {"ours": "a", "needs": ["two guests"]}
# Listeners outlive a device, and unread messages keep their chunks.
NOT_OF_A_DEVICE = "cm_ids", "pool_chunks"


def delete(host):
    seconds = host.delete_device()
    check(seconds < 5 * SLOWDOWN, f"deleting the device took {seconds:.1f} s")
    left = {name: count for name, count in host.live_objects().items() if name not in NOT_OF_A_DEVICE}
    check_equal(left, {}, "what is left of the device")
    return seconds


@test(**APART, tags=["closes-listener"])
def absent_at_load(a, b):
    a.unload()
    a.delete_device()
    a.load()
    with fails_with(errno.EADDRNOTAVAIL):
        a.socket(transport=None)
    right = b.socket()
    a.add_device()
    exchange(a.socket(), right)


@test(**APART, tags=["closes-listener"])
def deleted_under_traffic(a, b):
    traffic = Traffic(a, b)
    deleting, resuming = [], []
    for number in range(rounds(3) if b.ours else 1):
        with during(f"round {number}"):
            deleting.append(delete(a))
            a.add_device()
            start = time.monotonic()
            traffic.advance()
            resuming.append(time.monotonic() - start)
    figures(deletions=len(deleting), longest_deletion_s=max(deleting), longest_recovery_s=max(resuming),
            messages=traffic.finish())


@test(ours="ab", needs=["two guests"], tags=["closes-listener"])
def deleted_while_connecting(a, b):
    sink, absent = b.socket(), a.absent_neighbour()
    for tos in range(1, 1 + rounds(3)):
        with during(f"round {tos}"):
            sock = a.socket(tos=tos)
            sock.send((absent, 9), b"never")
            sock.send(sink.name, b"%d" % tos)
            delete(a)
            a.add_device()
            sink.expect(b"%d" % tos)
    ping_pong(a.socket(), sink)


@test(ours="ab", needs=["two guests"], tags=["closes-listener"])
def deleted_under_rdma(a, b):
    """a has traffic, unread messages, operations and lent memory when its device goes. Its old key is then dead."""
    issuing, lending = Batches(a, b), Batches(b, a)
    unread = Flow(b.socket(), a.socket(), count=12, reading=False)
    unread.sender.result()
    traffic = Traffic(a, b)
    for batches in issuing, lending:
        batches.start()
    delete(a)
    unread.start_reading()
    unread.finish()
    a.add_device()
    issuing.check()
    lending.check(list(Status), is_key_dead=True)
    traffic.finish()
    lending.target.register()
    figures(**issuing.finish())
    lending.finish()


@test(ours="ab", needs=["two guests", "test build"], tags=["closes-listener"])
def idle_socket_holds_region_and_messages(a, b):
    target = Target(b, a, 64 * KIB)
    pinned = a.pinned_pages()
    old = [target.owner.get_mr(target.remote.address, length) for length in (4 * KIB, 64 * KIB) * 3]
    unread = Flow(b.socket(), a.socket(), count=36, reading=False)
    unread.sender.result()
    ping_pong(target.user, target.owner)
    figures(deletion_s=delete(a))
    unread.start_reading()
    unread.finish()
    with fails_with(errno.ENODEV, errno.EAGAIN):
        target.owner.get_mr(target.remote.address, PAGE)
    a.add_device()
    ping_pong(target.user, target.owner)
    new = [target.owner.get_mr(target.remote.address, length) for length in (4 * KIB, 64 * KIB) * 6]
    check(not set(old) & set(new), "a key that the socket holds was issued again")
    ping_pong(target.owner, target.user)
    target.cookie = old[1]
    target.local.fill(0, PAGE, 1)
    target.refused(uapi.WRITE, [(0, PAGE)])
    ping_pong(target.user, target.owner)
    target.remote.expect()
    target.cookie = new[1]
    target.round_trip(64 * KIB, 2)
    for cookie in old + new:
        target.owner.free_mr(cookie, uapi.INVALIDATE)
    wait_for(lambda: a.pinned_pages() == pinned, "the pages to be unpinned")


@test(**APART, tags=["closes-listener"])
def unloaded_with_no_device(a, b):
    for sock in connect(a, b):
        sock.close()
    delete(a)
    a.unload()
    a.add_device()
    a.load()
    exchange(*connect(a, b))

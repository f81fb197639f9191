# SPDX-License-Identifier: GPL-2.0
"""RDMA reads and writes, and their notifications. Host a issues them."""
from lib import adapter, uapi
from lib.batches import Batches
from lib.checks import PATIENCE, check, check_equal, during, rounds, wait_for
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.operations import Target
from lib.registry import test
from lib.traffic import ping_pong
from lib.uapi import FENCE, KIB, MIB, NOTIFY, PAGE, READ, SILENT, WRITE, Status

DIRECTIONS = [KsftNamedVariant("write", WRITE), KsftNamedVariant("read", READ)]
# Tried before any region is lent: the C module cannot reconnect while a socket holds one.
UNKNOWN_KEY = 0x00777700
FORCED = {"force_read_registration": 1}


def move(target, direction, pieces, remote_offset, seed):
    """Moves the local pieces, and checks the whole of the buffer that they land in."""
    local, skip = [], 0
    for offset, length in pieces:
        local.append((offset, length, seed, skip))
        skip += length
    remote = [(remote_offset, skip, seed)]
    source, sink = (target.local, target.remote) if direction == WRITE else (target.remote, target.local)
    source.call(fill_all, local if direction == WRITE else remote)
    sink.clear()
    target.start(direction | NOTIFY, pieces, remote_offset, data=b"moved")
    check_equal(target.user.status(), Status.SUCCESS, "status")
    # With bounce buffers it is the message that has the owner's buffer synced.
    if not adapter.BOUNCES:
        sink.expect(*(remote if direction == WRITE else local))
    target.owner.expect(b"moved")
    if adapter.BOUNCES:
        sink.expect(*(remote if direction == WRITE else local))


def fill_all(buffer, pieces):
    for piece in pieces:
        buffer.fill(*piece)


@test()
@ksft_variants(DIRECTIONS)
def sizes(a, b, direction):
    target = Target(a, b, MIB + PAGE)
    target.register(0, MIB)
    for offset, length in (0, 1), (0, PAGE), (7, 8 * KIB), (100, 65537), (0, MIB), (1, MIB):
        with during(f"{length} bytes from {offset}"):
            move(target, direction, [(offset, length)], 0, length)


@test()
@ksft_variants(DIRECTIONS)
def page_edges(a, b, direction):
    target = Target(a, b, 2 * PAGE)
    target.register()
    for length in 2, 9, 81, 513:
        for local, remote in (1, length), (length - 1, 1), (length, length // 2), (0, 0):
            with during(f"{length} bytes, {local} and {remote} before the edge"):
                move(target, direction, [(PAGE - local, length)], PAGE - remote, length + local)


def scatterings():
    yield [(9000, 100), (10, 5000), (20000, 1), (30000, 12288)]
    yield [(at * 5000 + at % 7, 4000 + at) for at in range(33)]
    yield [(at * 100, 1 + at % 90) for at in range(200)]


@test()
@ksft_variants(DIRECTIONS)
def many_vectors(a, b, direction):
    target = Target(a, b, 200 * KIB)
    target.register()
    for pieces in scatterings():
        with during(f"{len(pieces)} vectors"):
            move(target, direction, pieces, 3, len(pieces))


@test(ours="a")
@ksft_variants(DIRECTIONS)
def more_vectors_than_the_ring(a, b, direction):
    a.tune(max_send_wr=8)
    target = Target(a, b, 128 * KIB)
    target.register()
    move(target, direction, [(at * 128, 100) for at in range(1024)], 0, 1)


@test(ours="a", parameters=FORCED, needs=["read sinks"])
def registered_read_sink(a, b):
    """The path that iWARP hardware needs for every read, forced on rxe."""
    target = Target(a, b, MIB + PAGE)
    target.register(0, MIB)
    check(a.rdma_resources()[f"{a.device} mr"] > 0, "a lends nothing, and has no region for a sink either")
    for pieces in [(0, 1)], [(PAGE - 1, 2)], [(1, MIB)], *scatterings():
        with during(f"{len(pieces)} vectors, the first {pieces[0]}"):
            move(target, READ, pieces, 0, len(pieces))
    Batches(a, b).finish()


@test()
def fence(a, b):
    """The owner overwrites its buffer on seeing the message, so the read must have finished by then."""
    target = Target(a, b, MIB)
    target.register()
    for seed in range(rounds(3)):
        target.remote.fill(0, MIB, seed)
        overwriter = target.owner.start(clear_on_message, target.remote)
        target.start(READ | FENCE | NOTIFY, [(0, MIB)], data=b"read")
        check_equal(target.user.status(), Status.SUCCESS, "status")
        overwriter.result()
        target.local.expect((0, MIB, seed))


def clear_on_message(sock, buffer):
    sock.expect(b"read")
    buffer.write(buffer.size - PAGE, bytes(PAGE))


@test()
def unnotified(a, b):
    target = Target(a, b, 20000)
    target.register()
    target.local.fill(0, 20000, 1)
    target.start(WRITE, [(0, 20000)], data=b"after the write")
    target.owner.expect(b"after the write")
    target.remote.expect((0, 20000, 1))
    ping_pong(target.user, target.owner)
    target.user.expect_nothing()


def close(sock):
    sock.close()


@test(ours="a")
@ksft_variants(DIRECTIONS)
def silent(a, b, direction):
    """No header goes, so no ack comes: the operation must still complete and let go of its pages."""
    target = Target(a, b, 20000)
    target.register()
    source, sink = (target.local, target.remote) if direction == WRITE else (target.remote, target.local)
    source.fill(0, 20000, 1)
    pinned = a.pinned_pages()
    target.start(direction | SILENT | NOTIFY, [(0, 20000)])
    check_equal(target.user.status(), Status.SUCCESS, "status")
    target.collect()
    sink.expect((0, 20000, 1))
    ping_pong(target.user, target.owner)
    target.start(direction | SILENT, [(0, 20000)])
    target.user.start(close).result(PATIENCE)
    wait_for(lambda: a.pinned_pages() == pinned, "the pages to be unpinned")
    target.owner.expect_nothing()


@test()
def one_notification_each(a, b):
    batches = Batches(a, b)
    for _ in range(rounds(4)):
        batches.run_undisturbed()
    batches.finish()


@test(ours="a")
@ksft_variants(DIRECTIONS)
def wrong_key(a, b, direction):
    target = Target(a, b, PAGE)
    target.cookie = UNKNOWN_KEY
    target.refused(direction, [(0, PAGE)])
    ping_pong(target.user, target.owner)
    target.user.expect_nothing()
    target.register()
    target.round_trip(PAGE, 1)


@test(ours="a")
def errors_only(a, b):
    """RDS_RECVERR reports failures of operations that asked for nothing, and no successes."""
    target = Target(a, b, PAGE)
    target.user.set_option(uapi.RECVERR, 1)
    target.cookie = UNKNOWN_KEY
    target.start(WRITE, [(0, PAGE)])
    target.expect_refusal()
    ping_pong(target.user, target.owner)
    target.register()
    target.start(WRITE, [(0, PAGE)], data=b"fine")
    target.owner.expect(b"fine")
    ping_pong(target.user, target.owner)
    target.user.expect_nothing()


@test(needs=["two guests"], ours="a")
def cancelled(a, b):
    sock, buffer = a.socket(), a.buffer(PAGE)
    absent = (a.absent_neighbour(), 4000)
    pinned = a.pinned_pages()
    sock.rdma(absent, WRITE | NOTIFY, 1, [(buffer.address, PAGE)], token=1)
    sock.rdma(absent, READ | NOTIFY, 1, [(buffer.address, PAGE)], token=2)
    sock.atomic(absent, uapi.CMSG_FADD, 1, buffer.address, [1], token=3)
    sock.cancel(absent)
    messages, notifications = sock.pending()
    check_equal((messages, sorted(notifications)), ([], [(token, Status.CANCELED) for token in (1, 2, 3)]), "pending")
    check_equal(a.pinned_pages(), pinned, "pinned pages")
    ping_pong(sock, b.socket())


def start_and_cancel(sock, to, cookie, address, length, count):
    for token in range(count):
        sock.rdma(to, (WRITE, READ)[token % 2] | NOTIFY, cookie, [(address + token % 2 * length, length)],
                  token % 2 * length, token)
    sock.cancel(to)
    return sorted(sock.pending()[1])


@test(ours="a")
def cancelled_in_flight(a, b):
    length, count = 128 * KIB, 12
    target = Target(a, b, 2 * length)
    target.register()
    found = target.user.call(start_and_cancel, target.owner.name, target.cookie, target.local.address, length, count)
    check_equal([token for token, _ in found], list(range(count)), "tokens notified")
    check({status for _, status in found} <= {Status.SUCCESS, Status.CANCELED}, f"statuses: {found}")
    ping_pong(target.user, b.socket())
    target.user.expect_nothing()

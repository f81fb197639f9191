# SPDX-License-Identifier: GPL-2.0
"""Atomic operations. rxe has the plain ones, and siw has none. Host a issues them."""
from lib import adapter
from lib.checks import check, check_equal, during, rounds
from lib.operations import Target
from lib.registry import test
from lib.traffic import ping_pong
from lib.uapi import ALL_BITS, CMSG_CSWP, CMSG_FADD, CMSG_MASKED_CSWP, CMSG_MASKED_FADD, NOTIFY, PAGE, SILENT, Status

START = 0x1122334455667788
# The operation, its operands, and the word that it leaves.
PLAIN = [(CMSG_FADD, [5], START + 5), (CMSG_FADD, [ALL_BITS], START - 1),
         (CMSG_CSWP, [START, 42], 42), (CMSG_CSWP, [START + 1, 42], START),
         (CMSG_MASKED_FADD, [0x100, 0], START + 0x100), (CMSG_MASKED_CSWP, [START, 7, ALL_BITS, ALL_BITS], 7)]
MASKED = [(CMSG_MASKED_FADD, [0xff, 0x80]), (CMSG_MASKED_CSWP, [0x88, 0xff00, 0xff, 0xff00])]


def word_to_work_on(a, b):
    target = Target(a, b, PAGE)
    target.register(8, 64)
    return target


def check_refused(target, kind, operands):
    with during(f"operation {kind} of {operands}"):
        target.remote.set_word(8, START)
        check_equal(target.atomic(kind, *operands), Status.OTHER_ERROR, "status")
        ping_pong(target.user, target.owner)
        check_equal(target.remote.word(8), START, "the remote word")


@test(ours="ab", tags=["sample-rxe"])
def plain(a, b):
    target = word_to_work_on(a, b)
    resets = a.drops(b.address)
    for kind, operands, result in PLAIN:
        if not adapter.has_atomics(a.link):
            check_refused(target, kind, operands)
            continue
        with during(f"operation {kind} of {operands}"):
            target.local.clear()
            target.remote.set_word(24, START)
            check_equal(target.atomic(kind, *operands, remote_offset=16), Status.SUCCESS, "status")
            target.collect()
            check_equal((target.local.word(0), target.remote.word(24)), (START, result), "the fetched and remote words")
    ping_pong(target.user, target.owner)
    target.user.expect_nothing()
    check_equal(a.drops(b.address), resets, "reconnects")
    if adapter.has_atomics(a.link):
        check_equal((a.count("ib_atomic_fadd"), a.count("ib_atomic_cswp")), (3, 3), "ib_atomic_fadd and _cswp")


@test(ours="a")
def masked(a, b):
    """Neither device has masked atomics."""
    target = word_to_work_on(a, b)
    resets = a.drops(b.address)
    for kind, operands in MASKED:
        check_refused(target, kind, operands)
    target.user.expect_nothing()
    check_equal(a.drops(b.address), resets, "reconnects")


@test(ours="ab", needs=["atomics"])
def with_a_message(a, b):
    target = word_to_work_on(a, b)
    target.user.atomic(target.owner.name, CMSG_FADD, target.cookie, target.local.address, [3], data=b"added")
    target.owner.expect(b"added")
    if not adapter.BOUNCES:
        check_equal(target.remote.word(8), 3, "the word when the message arrives")
    check_equal(target.user.status(), Status.SUCCESS, "status")
    target.collect()
    check_equal(target.remote.word(8), 3, "the word")


@test(ours="ab", needs=["atomics"])
def bad_target(a, b):
    target = word_to_work_on(a, b)
    # A misaligned one is refused before it is posted.
    for offset, status in (4, Status.OTHER_ERROR), (PAGE, Status.REMOTE_ERROR):
        with during(f"offset {offset}"):
            check_equal(target.atomic(CMSG_FADD, 1, remote_offset=offset), status, "status")
            ping_pong(target.user, target.owner)
            target.remote.expect()
    target.user.expect_nothing()


@test(ours="a only")
def refused_by_the_c_module(a, b):
    """Its keys do not allow atomics. Nor does it reconnect while it lends one, so no message follows."""
    target = word_to_work_on(a, b)
    status = target.atomic(CMSG_FADD, 1)
    check(status in (Status.REMOTE_ERROR, Status.DROPPED), f"it completed with {status!r}")
    target.remote.expect()


def count_up(host, to, cookie, count):
    sock, results = host.socket(), host.buffer(8 * count)
    for token in range(count):
        sock.atomic(to, CMSG_FADD, cookie, results.address + 8 * token, [1], 0, NOTIFY | SILENT, token)
    for token in range(count):
        check_equal(sock.status(token), Status.SUCCESS, "status")
    return [results.word(8 * token) for token in range(count)]


@test(ours="ab", needs=["atomics"])
def shared_counter(a, b):
    target, count = word_to_work_on(a, b), rounds(60)
    jobs = [a.start(count_up, target.owner.name, target.cookie, count) for _ in range(3)]
    check_equal(sorted(sum((job.result() for job in jobs), [])), list(range(3 * count)), "the values fetched")
    target.collect()
    check_equal(target.remote.word(8), 3 * count, "the counter")

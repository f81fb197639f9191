# SPDX-License-Identifier: GPL-2.0
"""The two pools of memory regions, and their module parameters."""
import errno
import random

from harness import uapi
from harness.checks import check, check_equal, fails_with, figures, rounds, wait_for
from harness.operations import Target
from harness.rds_socket import unless_busy
from harness.registry import test
from harness.remote import Job
from harness.uapi import KIB, MIB, Status

LARGE, SMALL = 3, 5
TINY = {"rds_ib_mr_1m_pool_size": LARGE, "rds_ib_mr_8k_pool_size": SMALL}


def take_all(sock, address, length):
    cookies = []
    while len(cookies) < 100 and (cookie := unless_busy(sock.get_mr, address, length)):
        cookies += cookie
    return cookies


def check_capacity(sock, address):
    """Large regions first, since a small one may borrow from their pool."""
    def both():
        sock.free_mr(0)
        taken = take_all(sock, address, 64 * KIB), take_all(sock, address, 4 * KIB)
        for cookie in sum(taken, []):
            sock.free_mr(cookie)
        check(len(taken[0]) <= LARGE and len(taken[1]) <= SMALL, f"the pools gave {list(map(len, taken))} regions")
        return list(map(len, taken)) == [LARGE, SMALL]
    wait_for(both, "the pools to give all their regions")


@test(ours="b", parameters=TINY)
def sized_by_parameters(a, b):
    target = Target(a, b, 64 * KIB)
    target.owner.call(check_capacity, target.remote.address)
    check_equal(b.ib_connection(a.address).mr_max, LARGE, "rdma_mr_max")
    for size in "1m", "8k":
        check(b.count(f"ib_rdma_mr_{size}_pool_depleted") > 0, f"the {size} pool was never counted as empty")


@test(ours="b", parameters=TINY)
def empty_pool_passes(a, b):
    target = Target(a, b, 64 * KIB)
    cookies = target.owner.call(take_all, target.remote.address, 64 * KIB)
    pinned = b.pinned_pages()
    with fails_with(errno.EAGAIN):
        target.owner.send_mapping(target.user.name, target.remote.address, 64 * KIB)
    check_equal(b.pinned_pages(), pinned, "pinned pages")
    target.owner.free_mr(cookies[0])
    target.lend()
    target.round_trip(64 * KIB, 1)


def lend_repeatedly(host, to, seed, count):
    sock, buffer, dice = host.socket(), host.buffer(MIB), random.Random(seed)
    for number in range(count):
        length = MIB if number == seed % count else dice.choice((8 * KIB, 8 * KIB, 40 * KIB))
        cookie = sock.send_mapping_patiently(to, buffer.address, length, 0, b"%d %d" % (length, seed + number))
        sock.expect(b"written")
        buffer.expect_part(0, length, seed + number)
        sock.free_mr(cookie, dice.choice((0, uapi.INVALIDATE)))
        if number % 4 == 0:
            sock.free_mr(0)
        Job.current().progress += 1


def write_on_request(sock, buffer, count):
    for _ in range(count):
        request = sock.receive()
        length, seed = map(int, request.data.split())
        buffer.fill(0, length, seed)
        sock.rdma(request.sender, uapi.WRITE | uapi.NOTIFY, request.cookie, [(buffer.address, length)], data=b"written")
        check_equal(sock.status(), Status.SUCCESS, "status")


@test(ours="b", parameters=TINY)
def many_tasks(a, b):
    """More tasks than regions: every one finishes, and the pools are as large afterwards as before."""
    tasks, count, writer = 10, rounds(8), a.socket()
    jobs = [b.start(lend_repeatedly, writer.name, 101 * task, count) for task in range(tasks)]
    jobs.append(writer.start(write_on_request, a.buffer(MIB), tasks * count))
    for job in jobs:
        job.result()
    b.socket().call(check_capacity, b.buffer(64 * KIB).address)
    figures(tasks=tasks, registrations=tasks * count)

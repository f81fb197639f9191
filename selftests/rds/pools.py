# SPDX-License-Identifier: GPL-2.0
"""The two pools of memory regions, and their module parameters."""
import errno
import random

from lib import uapi
from lib.checks import check, check_equal, fails_with, figures, rounds
from lib.mr_pools import LARGE, TINY, check_capacity, take_all
from lib.operations import Target
from lib.registry import test
from lib.remote import Job
from lib.uapi import KIB, MIB, Status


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
    target.register()
    target.round_trip(64 * KIB, 1)


def register_repeatedly(host, to, seed, count):
    sock, buffer, rng = host.socket(), host.buffer(MIB), random.Random(seed)
    for number in range(count):
        length = MIB if number == seed % count else rng.choice((8 * KIB, 8 * KIB, 40 * KIB))
        cookie = sock.send_mapping_patiently(to, buffer.address, length, 0, b"%d %d" % (length, seed + number))
        sock.expect(b"written")
        buffer.expect_part(0, length, seed + number)
        sock.free_mr(cookie, rng.choice((0, uapi.INVALIDATE)))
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


@test(ours="b", parameters=TINY, tags=["sample-rxe"])
def many_tasks(a, b):
    """More tasks than regions: every one finishes, and the pools are as large afterwards as before."""
    tasks, count, writer = 10, rounds(8), a.socket()
    jobs = [b.start(register_repeatedly, writer.name, 101 * task, count) for task in range(tasks)]
    jobs.append(writer.start(write_on_request, a.buffer(MIB), tasks * count))
    for job in jobs:
        job.result()
    b.socket().call(check_capacity, b.buffer(64 * KIB).address)
    figures(tasks=tasks, registrations=tasks * count)

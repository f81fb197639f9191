# SPDX-License-Identifier: GPL-2.0
"""Allocations fail in host a's kernel. No message is lost, and traffic goes on."""
import contextlib
import errno
import itertools

from lib.batches import Batches
from lib.checks import check, check_equal, wait_for
from lib.failing_allocations import ALLOCATORS, ENDLESS, Injector, failing, repeat_until_failed
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.mr_pools import count_failures
from lib.operations import Target
from lib.registry import test
from lib.traffic import MIXED, Flow, connect, exchange, ping_pong
from lib.uapi import KIB, Status

FAILING = {"ours": "ab", "needs": ["failslab"], "tags": ["sample-rxe"]}
MODULES = "rds_rdma", "rdma_ulp"


def send_despite_enomem(sock, to, data):
    """The first send to an address allocates its connection."""
    while True:
        try:
            return sock.send(to, data)
        except OSError as error:
            check_equal(error.errno, errno.ENOMEM, "the error of a send")


@test(**FAILING)
@ksft_variants(ALLOCATORS)
def while_connecting(a, b, allocator):
    injector, lanes = a.call(Injector, allocator, "rds_rdma"), itertools.count(1)
    for host in a, b:
        host.change("/proc/sys/net/rds/reconnect_max_delay_ms", 50)

    def sockets_on_a_new_lane():
        """Each end starts every other connection."""
        tos = next(lanes)
        ends = a.socket(tos=tos), b.socket(tos=tos)
        return ends if tos % 2 else ends[::-1]

    def first_message(source, sink):
        source.call(send_despite_enomem, sink.name, b"first")
        sink.expect(b"first", source.name)
        ping_pong(source, sink)
    repeat_until_failed(injector, MODULES, 20, first_message, prepare=sockets_on_a_new_lane)
    exchange(*connect(a, b))


@test(**FAILING)
@ksft_variants(ALLOCATORS)
def under_traffic(a, b, allocator):
    injector = a.call(Injector, allocator, "rds_rdma")
    ends = connect(a, b)
    repeat_until_failed(injector, MODULES, 40, lambda: exchange(*ends, [*MIXED, 300 * KIB]), times=20)
    exchange(*ends)


@test(**FAILING)
def while_issuing_rdma(a, b):
    """An operation may be reported as failed. One that is reported as done has moved its bytes."""
    injector, batches = a.call(Injector, "failslab", "rds_rdma"), Batches(a, b)

    def batch():
        batches.start()
        batches.check([Status.SUCCESS, Status.DROPPED, Status.OTHER_ERROR])
    repeat_until_failed(injector, ["rds_rdma"], 20, batch, times=5)
    batches.finish()


@test(**FAILING)
def while_registering(a, b):
    injector, target = a.call(Injector, "failslab", "rds_rdma"), Target(b, a, 40 * KIB)
    pinned, refused = a.pinned_pages(), []

    def register():
        refused.append(target.owner.call(count_failures, target.remote.address, 6))
    repeat_until_failed(injector, ["rds_rdma"], 40, register, times=5)
    check(any(refused), "no registration failed")
    target.owner.free_mr(0)
    wait_for(lambda: a.pinned_pages() == pinned, "the pages to be unpinned")
    target.register()
    target.round_trip(40 * KIB, 1)


@test(**FAILING)
@ksft_variants([KsftNamedVariant("protocol", "rds_rdma"), KsftNamedVariant("layer", "rdma_ulp")])
def while_closing(a, b, module):
    """With no memory at all, sockets with unread messages and an MR close, and the module unloads."""
    injector, pinned, buffer = a.call(Injector, "failslab", "rds_rdma"), a.pinned_pages(), a.buffer(40 * KIB)
    left, right = connect(a, b)
    queued = a.count("recv_queued")
    Flow(right, left, count=len(MIXED), reading=False).sender.result()
    wait_for(lambda: a.count("recv_queued") > queued + len(MIXED), "the messages to arrive")
    left.get_mr(buffer.address, buffer.size)
    connecting = a.socket(tos=1)
    with failing(injector, module, 100, ENDLESS):
        with contextlib.suppress(OSError):
            connecting.send(right.name, b"never read")
        wait_for(injector.failures, "a new connection to find no memory")
        for sock in left, right, connecting:
            sock.close()
        wait_for(lambda: a.pinned_pages() == pinned, "the pages to be unpinned")
        a.unload()
    a.load()
    exchange(*connect(a, b))

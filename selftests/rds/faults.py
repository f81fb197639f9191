# SPDX-License-Identifier: GPL-2.0
"""Failing each fallible step in turn, and RDMA under forced drops. Faults are injected on host a."""
import errno
import itertools
import random
import time

from lib import uapi
from lib.batches import Batches
from lib.checks import check, check_equal, during, figures, rounds, wait_for
from lib.credit_modes import CREDIT_MODES, check_mode, skip_unless_possible
from lib.dut import Dut
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.mr_pools import TINY, check_capacity, count_failures
from lib.operations import Target
from lib.registry import test
from lib.remote import Job
from lib.storm import reset_at_random
from lib.sweep import sweep
from lib.traffic import Flow, Traffic, connect, exchange, ping_pong
from lib.uapi import KIB, MIB, Status

INJECTING = {"ours": "ab", "needs": ["two guests", "test build"], "seconds": 300}
# On either side, this step of connecting makes one of its completion queues.
STEP_OF_QUEUE_PAIR = 3


@test(**INJECTING)
@ksft_variants([KsftNamedVariant("connect", 1), KsftNamedVariant("accept", -1)])
def each_step_of(a, b, order):
    source, destination = (a, b)[::order]
    sink = destination.socket()

    def first_message(step):
        sock = source.socket(tos=step)
        sock.send(sink.name, b"%d" % step)
        sink.expect(b"%d" % step)
        ping_pong(sock, sink)
        sock.close()
    sweep(a, "connect", first_message)


@test(**INJECTING)
@ksft_variants([KsftNamedVariant("connect", 1), KsftNamedVariant("accept", -1)])
def each_slow_step_of(a, b, order):
    """An operation that starts a connection succeeds, whichever end is ready first."""
    source, destination = (a, b)[::order]
    target = Target(source, destination, KIB)
    target.register()

    def first_operation(step):
        target.user = source.socket(tos=step)
        target.round_trip(KIB, step)
    sweep(a, "slow", first_operation, 200)
    check_equal(a.count("ib_drop_") + b.count("ib_drop_"), 0, "drops")


@test(**INJECTING)
@ksft_variants([KsftNamedVariant("connect", True), KsftNamedVariant("accept", False)])
def own_delay_is_not_the_peers(a, b, is_active):
    """A host so busy that making a queue pair outlasts the limit on an attempt still waits for the answer."""
    dut, before = Dut(a, b), a.injected()
    a.inject(f"slow {STEP_OF_QUEUE_PAIR} 5200")
    if is_active:
        dut.peer.listen()
        dut.sock.send(dut.peer.name, b"queued")
        link = dut.peer.next_request()
        check(link.accept(), "the module withdrew its request")
    else:
        link = dut.peer.attempt()
        check(link.their_offer(), "the request was refused")
    dut.check_delivery(link)
    timeouts = sum(a.count(f"ib_drop_{reason}") for reason in ("connect_timeout", "silent_host", "no_neighbour"))
    check_equal((a.injected() - before, timeouts), (1, 0), "delays and timeouts")


@test(**INJECTING)
def each_step_of_refill(a, b):
    """A new connection each time, so that the first filling of its ring is swept too."""
    a.tune(max_recv_wr=8)
    sink = a.socket()
    sweep(a, "refill", lambda step: Flow(b.socket(tos=step), sink, [100, 40000, 0, 5000], 4).finish())


@test(**INJECTING)
def each_post_of_messages(a, b):
    ends = connect(a, b)
    sweep(a, "post", lambda step: exchange(*ends, [100, 40000, 0, 5000, 64, 64]))


@test(**INJECTING)
def each_post_of_rdma(a, b):
    batches = Batches(a, b)

    def batch(step):
        batches.start()
        batches.check([Status.SUCCESS, Status.DROPPED, Status.OTHER_ERROR])
    sweep(a, "post", batch)
    batches.finish()


@test(**INJECTING, parameters=TINY)
@ksft_variants([KsftNamedVariant("register", "register"), KsftNamedVariant("post", "post")])
def each_step_of_registration(a, b, kind):
    target = Target(b, a, 40 * KIB)
    pinned = a.pinned_pages()

    def register(step):
        for length in 4 * KIB, 40 * KIB:
            cookie = register_after_a_failure(target, length)
            ping_pong(target.owner, target.user)
            transfer_unless_dropped(target, length, step)
            target.owner.free_mr(cookie, uapi.INVALIDATE)
        target.owner.free_mr(0)
        wait_for(lambda: a.pinned_pages() == pinned, "the pages to be unpinned")
    sweep(a, kind, register)
    a.socket().call(check_capacity, a.buffer(64 * KIB).address)


def register_after_a_failure(target, length):
    try:
        return target.register(0, length)
    except OSError as error:
        check(error.errno != errno.ETIMEDOUT, "the cookie never arrived")
        return target.register(0, length)


def transfer_unless_dropped(target, length, seed):
    """The one fault may drop the connection under the first write, but the key must be good."""
    target.local.fill(0, length, seed)
    for _ in range(2):
        target.start(uapi.WRITE | uapi.NOTIFY | uapi.SILENT, [(0, length)])
        if (status := target.user.status()) != Status.DROPPED:
            break
    check_equal(status, Status.SUCCESS, "status")
    target.collect()
    target.remote.expect_part(0, length, seed)


@test(**INJECTING | {"needs": ["two guests", "test build", "read sinks"]}, parameters={"force_read_registration": 1})
def each_step_of_a_read_sink(a, b):
    target = Target(a, b, 40 * KIB)
    target.register()

    def read(step):
        target.remote.fill(0, 40 * KIB, step)
        injected = a.injected()
        target.start(uapi.READ | uapi.NOTIFY | uapi.SILENT, [(0, 10 * KIB), (10 * KIB, 30 * KIB)])
        status = target.user.status()
        has_failed = a.injected() > injected
        check_equal(status, Status.DROPPED if has_failed else Status.SUCCESS, "status")
        if not has_failed:
            target.local.expect((0, 40 * KIB, step))
        ping_pong(target.user, target.owner)
    sweep(a, "register", read)
    target.round_trip(40 * KIB, 1)


@test(**INJECTING, parameters=TINY)
def thousands_of_failed_registrations(a, b):
    target, count = Target(b, a, 40 * KIB), rounds(2000)
    pinned = a.pinned_pages()
    a.inject(f"register 1 {10 * count}")
    check_equal(target.owner.call(count_failures, target.remote.address, count), count, "failures")
    a.disarm()
    check_equal(a.pinned_pages(), pinned, "pinned pages")
    target.register()
    target.round_trip(40 * KIB, 1)
    figures(faults_injected=count, deletion_s=a.delete_device())


@test(ours="ab", needs=["two guests"])
@ksft_variants(CREDIT_MODES)
def ring_runs_empty(a, b, sysctls):
    """At its cap on memory a posts no receives. b runs out of credits or, without them, gets RNR NAKs."""
    skip_unless_possible(a, sysctls)
    for host in a, b:
        host.tune(max_recv_wr=16, **sysctls)
    a.tune(max_recv_allocation=256)
    ends = connect(b, a, send_buffer=8 * MIB)
    check_mode(b, a, sysctls)
    drops = a.drops(b.address)
    flow = Flow(*ends, [64 * KIB, 64], 128, reading=False)
    flow.sender.result()
    wait_for(lambda: a.count("ib_rx_alloc_limit"), "the cap to be reached")
    if any(sysctls.values()):
        wait_for(lambda: int(b.debugfs_connection(a.address)["credits"]) <= 1, "the credits to run out")
    else:
        wait_for(lambda: a.debugfs_connection(b.address)["recv_ring"].startswith("0/"), "the ring to run empty")
        naks = b.rnr_naks()
        wait_for(lambda: b.rnr_naks() > naks, "an RNR NAK")
    check(b.unacknowledged() > 0, "the sender was not held back")
    flow.start_reading()
    flow.finish()
    check_equal(a.drops(b.address), drops, "drops")


@test(**INJECTING)
@ksft_variants(CREDIT_MODES)
def refills_keep_failing(a, b, sysctls):
    """Posting a receive fails too, so the connection may be dropped, and cannot be made again meanwhile."""
    skip_unless_possible(a, sysctls)
    for host in a, b:
        host.tune(max_recv_wr=16, **sysctls)
    flow = Flow(*connect(b, a, send_buffer=256 * KIB), [20000, 64])
    flow.advance()
    check_mode(b, a, sysctls)
    before = a.injected()
    a.inject("refill 1 1000000000")

    def stalled():
        received = flow.receiver.done_so_far()
        time.sleep(0.5)
        return a.injected() > before and flow.receiver.done_so_far() == received
    wait_for(stalled, "the flow to stop")
    a.disarm()
    flow.advance()
    figures(faults_injected=a.injected() - before, messages=flow.finish())


@test(ours="ab", tags=["sample-rxe", "sample-siw", "sample-model"])
def rdma_cut_at_random(a, b):
    batches, rng = Batches(a, b), random.Random(1)
    start = time.monotonic()
    batches.run_undisturbed()
    span = time.monotonic() - start
    for number in itertools.count():
        if number >= rounds(25) and batches.statuses[Status.DROPPED]:
            break
        with during(f"round {number}, after {batches.statuses[Status.DROPPED]} operations were cut"):
            batches.start()
            time.sleep(rng.uniform(0, span / 2))
            rng.choice((a, b)).reset()
            batches.check()
    figures(reconnects=a.reconnects(), **batches.finish())


def churn(host, to, seed):
    """Register, send, free and close, in every order that one task can."""
    job, rng, buffer = Job.current(), random.Random(seed), host.buffer(64 * KIB)
    while not job.stopping.is_set():
        sock = host.socket()
        for _ in range(rng.randrange(1, 4)):
            length = rng.choice((100, 8 * KIB, 64 * KIB))
            if rng.random() < 0.5:
                cookie = sock.get_mr_patiently(buffer.address, length)
            else:
                cookie = sock.send_mapping_patiently(to, buffer.address, length)
            if rng.random() < 0.7:
                sock.free_mr(cookie, rng.choice((0, uapi.INVALIDATE)))
        sock.close()
        job.progress += 1
    return job.progress


@test(ours="ab", tags=["sample-rxe"])
def registering_while_dropped(a, b):
    traffic = Traffic(a, b, [3000])
    pinned = a.pinned_pages()
    tasks = [a.start(churn, (b.address, 9), seed) for seed in range(3)]
    storm = a.start(reset_at_random, 1, 0.01, 0.1)
    storm.reach(rounds(50))
    for task in tasks:
        task.reach(2)
    resets, sockets = storm.stop(), sum(task.stop() for task in tasks)
    check(a.reconnects() > 0, "the resets dropped nothing")
    figures(resets=resets, sockets=sockets, messages=traffic.finish())
    wait_for(lambda: a.pinned_pages() == pinned, "the pages to be unpinned")

# SPDX-License-Identifier: GPL-2.0
"""Loss, delay and outages between the guests, and a peer that dies."""
import time

from lib import relay
from lib.batches import Batches
from lib.checks import PATIENCE, RECOVERY_SECONDS, check, check_equal, during, figures, rounds, wait_for
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.operations import Target
from lib.races import send_first_from_both
from lib.rds_socket import Socket
from lib.registry import test
from lib.testbed import Testbed
from lib.traffic import Flow, Traffic, connect, exchange, ping_pong
from lib.uapi import FENCE, NOTIFY, READ, SILENT, WRITE, Status

RELAYED = {"ours": "ab", "needs": ["two guests", "relay"], "seconds": 240}


def heal_and_time(traffic):
    """Ends the fault, and returns the seconds until a message sent after that has arrived in each direction."""
    relay.heal()
    start = time.monotonic()
    traffic.advance()
    seconds = time.monotonic() - start
    check(seconds < RECOVERY_SECONDS, f"traffic resumed {seconds:.1f} s after the fault ended")
    return seconds


def run_under_faults(a, b, faults):
    traffic, lost_before = Traffic(a, b, patience=4 * PATIENCE), relay.dropped()
    recoveries = []
    for seconds, fault in faults:
        with during(f"{fault} for {seconds} s"):
            relay.impair(**fault)
            time.sleep(seconds)
            recoveries.append(heal_and_time(traffic))
    messages = traffic.finish()
    wait_for(lambda: relay.dropped() > lost_before, "the relay to count what it dropped")
    figures(packets_dropped=relay.dropped() - lost_before, reconnects=a.reconnects(),
            longest_recovery_s=max(recoveries), messages=messages)


@test(**RELAYED)
def loss(a, b):
    run_under_faults(a, b, [(2, {"loss": 1}), (2, {"loss": 10}), (2, {"loss": 40})])


@test(**RELAYED)
def outage(a, b):
    run_under_faults(a, b, [(0.5, {"outage": 1}), (9, {"outage": 1})])


@test(**RELAYED)
def rdma_under_loss(a, b):
    batches = Batches(a, b)
    for fault in {"loss": 5}, {"outage": 1}:
        with during(fault):
            relay.impair(**fault)
            batches.start()
            time.sleep(1)
            a.reset()
            relay.heal()
            batches.check()
    figures(**batches.finish())


@test(ours="ab", needs=["two guests", "relay", "rxe", "regions"])
def registration_behind_a_lost_frame(a, b):
    """Sending the frame again must not repeat the registration, which would fail the queue pair."""
    target = Target(a, b, 8192)
    relay.impair(outage=1)
    target.owner.send(target.user.name, b"lost")
    lending = target.owner.start(Socket.send_mapping, target.user.name, target.remote.address, 8192)
    time.sleep(1.5)
    relay.heal()
    target.user.expect(b"lost")
    check_equal(target.user.expect(b"").cookie, lending.result(PATIENCE), "the cookie that arrived")
    check_equal(b.count("ib_drop_queue_error"), 0, "failed queue pairs")


@test(ours="ab", needs=["two guests", "relay", "rxe", "read sinks"], parameters={"force_read_registration": 1})
def read_sink_behind_a_lost_frame(a, b):
    """Nor must it repeat the registration of a read's local end."""
    target = Target(a, b, 8192)
    target.register()
    for seed in range(2):
        target.remote.fill(0, 8192, seed)
        relay.impair(outage=1)
        target.user.send(target.owner.name, b"lost")
        target.start(READ | NOTIFY | SILENT, [(0, 8192)])
        time.sleep(1)
        relay.heal()
        check_equal(target.user.status(), Status.SUCCESS, "status")
        target.local.expect((0, 8192, seed))
        target.owner.expect(b"lost")


def write_many(sock, to, cookie, buffer, flags, count):
    for token in range(count):
        sock.rdma(to, WRITE | NOTIFY | flags, cookie, [(buffer.address + token, 1)], token, token)


@test(**RELAYED)
@ksft_variants([KsftNamedVariant("silent", SILENT), KsftNamedVariant("fenced", FENCE)])
def deep_queues_of_writes(a, b, flags):
    """Both ends have asked for many confirmations before either hears of the other's. Silent ones need no credit."""
    targets, count = [Target(a, b, 64), Target(b, a, 64)], 24
    for target in targets:
        target.register()
        target.local.fill(0, count, 1)
    drops = a.drops(b.address)
    relay.impair(delay_ms=1000)
    for job in [target.user.start(write_many, target.owner.name, target.cookie, target.local, flags, count)
                for target in targets]:
        job.result()
    relay.heal()
    for target in targets:
        check_equal([target.user.notification() for _ in range(count)],
                    [(token, Status.SUCCESS) for token in range(count)], "notifications")
        if flags == SILENT:
            target.collect()
        target.remote.expect_part(0, count, 1)
    check_equal(a.drops(b.address), drops, "drops")


@test(**RELAYED)
def simultaneous_connect(a, b):
    for number, fault in enumerate([{"delay_ms": 40}, {"delay_ms": 15, "loss": 20}]):
        with during(fault):
            relay.impair(**fault)
            lanes = range(1 + 10 * number, 1 + 10 * number + rounds(6))
            send_first_from_both(a, b, lanes, lambda: (time.sleep(0.1), a.reset(), time.sleep(1), relay.heal()))
    races = a.count("ib_connect_raced") + b.count("ib_connect_raced")
    check(races > 0, "no two requests crossed")
    figures(races=races)


@test(**RELAYED)
def simultaneous_connect_without_the_marker(a, b):
    """Each end gives way, as it would to the C module. On a slow link they stay in step, and must not go on so."""
    for host in a, b:
        host.tune(extensions=0)
    relay.impair(delay_ms=200)
    send_first_from_both(a, b, [1, 2])
    races = a.count("ib_connect_raced")
    check(0 < races <= 8, f"the requests of two lanes crossed {races} times")
    figures(races=races)


@test(ours="ab", needs=["two guests", "relay", "rxe"])
def handshake_never_completes(a, b):
    """The first frame stands in for the lost last message, and such a link ends as quickly as any other."""
    lost_before = relay.dropped()
    relay.impair(lose_rtu=1)
    traffic = Traffic(a, b)
    for number in range(rounds(10)):
        (a, b)[number % 2].reset()
        traffic.advance()
    wait_for(lambda: relay.dropped() > lost_before, "the relay to count what it dropped")
    figures(packets_dropped=relay.dropped() - lost_before, messages=traffic.finish())


def close_and_unload(host, sock):
    start = time.monotonic()
    sock.close()
    host.unload()
    return time.monotonic() - start


@test(**RELAYED)
@ksft_variants([KsftNamedVariant("loss", {"loss": 30}), KsftNamedVariant("outage", {"outage": 1})])
def teardown_during(a, b, fault):
    left, right = connect(a, b)
    relay.impair(**fault)
    for _ in range(8):
        left.send(right.name, bytes(100000))
    a.reset()
    left.send(right.name, bytes(100000))
    figures(seconds_to_unload=a.start(close_and_unload, left).result(PATIENCE))
    relay.heal()
    a.load()
    exchange(*connect(a, b))


@test(**RELAYED)
def peer_reloads_unseen(a, b):
    """a still believes in the old connection, and b's first flight is lost."""
    left, right = connect(a, b)
    exchange(left, right, [100], 100)
    relay.impair(outage=1)
    right.close()
    b.unload()
    b.load()
    right = b.socket()
    flow = Flow(right, left, count=12)
    flow.sender.result()
    time.sleep(1)
    relay.heal()
    start = time.monotonic()
    flow.finish()
    figures(recovery_s=time.monotonic() - start)
    ping_pong(left, right)


@test(**RELAYED)
def first_flight_after_reload_is_lost(a, b):
    """b's new connection is up, so what it sends into the outage comes again marked as retransmitted."""
    left, right = connect(a, b)
    exchange(left, right, [100], 100)
    right.close()
    b.unload()
    b.load()
    wait_for(lambda: b.connected(a.address), "a to reconnect")
    relay.impair(outage=1)
    right = b.socket()
    flow = Flow(right, left, [100], 10)
    flow.sender.result()
    b.reset()
    relay.heal()
    flow.finish()
    ping_pong(left, right)


@test(ours="ab", needs=["two guests", "lab", "relay"], seconds=400, tags=["reboots"])
def peer_reboots(a, b):
    left, right = connect(a, b)
    exchange(left, right, [100], 100)
    b = Testbed.current.reboot_b()
    right = b.socket()
    flow = Flow(right, left, count=24)
    b.reset()
    flow.finish()
    exchange(left, right)


@test(**RELAYED)
def dead_peer_on_an_idle_connection(a, b):
    ends = connect(a, b)
    wait_for(lambda: a.unacknowledged() + b.unacknowledged() == 0, "the connection to go idle")
    drops = a.drops(b.address)
    relay.impair(outage=1)
    start = time.monotonic()
    wait_for(lambda: not a.connected(b.address), "the dead peer to be noticed", 2 * PATIENCE)
    figures(seconds_to_notice=time.monotonic() - start)
    wait_for(lambda: a.drops(b.address) > drops, "the drop to be shown, once the link has been torn down")
    relay.heal()
    exchange(*ends)

# SPDX-License-Identifier: GPL-2.0
"""Making, dropping and remaking connections."""
import threading
import time

from lib.checks import check, check_equal, during, figures, rounds, wait_for
from lib.races import send_first_from_both
from lib.registry import test
from lib.remote import Job
from lib.storm import reset_at_random
from lib.traffic import Flow, Traffic, connect, exchange, ping_pong, reset_and_wait


@test(adds_connections=True)
def simultaneous(a, b):
    both_ours = a.ours and b.ours
    send_first_from_both(a, b, range(10, 10 + (rounds(16) if both_ours else 2)))
    figures(races=a.count("ib_connect_raced") + b.count("ib_connect_raced"))


def race_to_create(host, sink, tos, threads):
    socks = [host.socket(tos=tos) for _ in range(threads)]
    gate = threading.Barrier(threads)

    def send(sock):
        gate.wait()
        sock.send(sink, b"raced")
    for job in [sock.start(send) for sock in socks]:
        job.result()
    return socks


@test(ours="a", adds_connections=True, tags=["sample-rxe"])
def creation_race(a, b):
    sink = b.socket()
    for tos in range(20, 20 + (rounds(8) if b.ours else 1)):
        senders = sorted(sock.name for sock in a.call(race_to_create, sink.name, tos, 6))
        check_equal(sorted(sink.expect(b"raced").sender for _ in senders), senders, "senders")
        a.ib_connection(b.address, tos)
    ping_pong(a.socket(), sink)


def bind_repeatedly(host, addresses):
    job = Job.current()
    while not job.stopping.is_set():
        host.socket(addresses[job.progress % len(addresses)]).close()
        job.progress += 1
    return job.progress


@test(ours="ab", tags=["sample-rxe"])
def bind_while_accepting(a, b):
    addresses = [f"10.87.1.{number}" for number in range(1, 4)]
    for address in addresses:
        a.add_address(f"{address}/24")
    binder = a.start(bind_repeatedly, addresses)
    binder.reach(1)
    sink = a.socket()
    for tos in range(1, 13):
        b.socket(tos=tos).send(sink.name, b"%d" % tos)
        sink.expect(b"%d" % tos)
    figures(binds=binder.stop())


@test(ours="a")
def dropped_under_traffic(a, b):
    traffic = Traffic(a, b)
    before = a.drops(b.address)
    count = rounds(12 if b.ours else 4)
    for number in range(count):
        with during(f"drop {number}"):
            (b if b.ours and number % 2 else a).reset()
            traffic.advance()
    reconnects = a.drops(b.address) - before
    check(reconnects >= count, f"{count} resets gave {reconnects} reconnects")
    figures(reconnects=reconnects, messages=traffic.finish())


@test(ours="ab", tags=["sample-rxe", "sample-siw", "sample-model"])
def dropped_at_any_stage(a, b):
    """Resets from both ends, so close together that most land in the middle of set-up or shutdown."""
    traffic = Traffic(a, b)
    storms = [host.start(reset_at_random, seed, 0, 0.03) for seed, host in enumerate((a, b))]
    storms[0].reach(rounds(150))
    resets = sum(storm.stop() for storm in storms)
    traffic.advance()
    check(a.reconnects() > 0, "the resets dropped nothing")
    figures(resets=resets, reconnects=a.reconnects(), messages=traffic.finish())


@test(ours="a", tags=["sample-rxe"])
def own_address_dropped(a):
    traffic = Traffic(a, a)
    for _ in range(rounds(4)):
        reset_and_wait(a)
        traffic.advance()
    traffic.finish()


@test(ours="ab")
def one_lane_dropped(a, b):
    kept, dropped = connect(a, b, tos=1), connect(a, b, tos=2)
    before = a.debugfs_connection(b.address, 1)
    drops = a.debugfs_connection(b.address, 2)["drops"]
    a.reset(f"{a.address} {b.address} 2")
    wait_for(lambda: a.debugfs_connection(b.address, 2)["drops"] != drops, "the lane to be dropped")
    exchange(*dropped)
    exchange(*kept)
    after = a.debugfs_connection(b.address, 1)
    check_equal((after["qp"], after["drops"]), (before["qp"], before["drops"]), "the other lane's QP and drops")


@test(ours="ab", needs=["two guests"])
def peer_comes_late(a, b):
    b.unload()
    left = a.socket()
    left.send((b.address, 0))
    wait_for(lambda: a.reconnects() >= 2, "two attempts to be refused")
    b.load()
    left.expect(b"", (b.address, 0))
    exchange(left, b.socket())


@test(ours="a", needs=["two guests"])
def peer_never_comes(a, b):
    """Messages to an absent host wait without harming others, and can be cancelled."""
    absent = (a.absent_neighbour(), 4000)
    sock = a.socket()
    sock.send(absent, b"waits")
    Flow(a.socket(), b.socket(), count=12).finish()
    check(not a.connected(absent[0]), "connected to nobody")
    sock.cancel(absent)
    ping_pong(sock, b.socket())


def time_recoveries(host, far, count):
    left, right = host.socket(), host.socket(far)
    times = []
    for _ in range(count):
        ping_pong(left, right)
        time.sleep(0.05)
        start = time.monotonic()
        host.reset(f"{host.address} {far} 0")
        ping_pong(left, right)
        times.append(1000 * (time.monotonic() - start))
    return sorted(times)


@test(ours="ab", needs=["icount", "one guest"])
def recovery_time(a, b):
    """The guest's clock counts instructions here, so the limit does not depend on the machine's load."""
    times = a.call(time_recoveries, b.address, 30)
    check(a.reconnects() >= len(times), "the resets dropped nothing")
    figures(drops=len(times), median_ms=times[len(times) // 2], longest_ms=times[-1])
    check(times[-1] < 100, f"traffic took {times[-1]:.0f} ms to resume")

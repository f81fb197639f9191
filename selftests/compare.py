#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Measures how the loaded module, ours or the C one, gets over faults. Needs GUESTS=2 RELAY=1: see docs/faults.md.

It only reports figures. A scenario fails if a message is lost or traffic does not come back.
"""
import argparse
import statistics
import time

from lib import registry, relay, runner
from lib.checks import PATIENCE, figures
from lib.failover import SteadyTraffic, flap, router_after, router_at_once, router_before
from lib.fatal_frames import fatal_frames
from lib.ksft import ksft_pr
from lib.pattern import pattern
from lib.peer import Peer
from lib.ports import Bond, Ports, two_ports
from lib.races import send_first_from_both
from lib.testbed import Testbed
from lib.traffic import Flow, Traffic, connect, exchange

NEEDS = frozenset(["two guests", "relay"])
LONG = 4 * PATIENCE
ROUNDS = 5
LANES = 256


def timed(action):
    start = time.monotonic()
    action()
    return time.monotonic() - start


def recover_from(a, b, fault):
    traffic, times = Traffic(a, b, patience=2 * LONG), []
    for _ in range(ROUNDS):
        fault()
        times.append(traffic.time_to_resume(LONG))
        traffic.advance(LONG)
    figures(faults_injected=ROUNDS, reconnects=a.reconnects(), median_recovery_s=sorted(times)[ROUNDS // 2],
            longest_recovery_s=max(times), messages=traffic.finish())


def impaired(seconds, **fault):
    relay.impair(**fault)
    time.sleep(seconds)
    relay.heal()


def loss(a, b):
    recover_from(a, b, lambda: impaired(2, loss=10))


def outage(a, b):
    recover_from(a, b, lambda: impaired(9, outage=1))


def device_deleted(a, b):
    deletions = []
    recover_from(a, b, lambda: (deletions.append(a.delete_device()), a.add_device()))
    figures(longest_deletion_s=max(deletions))


def simultaneous_connects(a, b):
    relay.impair(delay_ms=40)
    seconds = timed(lambda: send_first_from_both(a, b, range(1, 9)))
    figures(lanes=8, seconds=seconds, races=a.count("ib_connect_raced") + b.count("ib_connect_raced"))


def peer_reboots(a, b):
    exchange(*connect(a, b), [100], 100)
    left, right = a.socket(), Testbed.current.reboot_b().socket()
    for end in left, right:
        end.set_patience(LONG)
    figures(recovery_s=timed(Flow(right, left, count=24).finish), messages=24)


def bad_frames(a, b):
    """Each on a connection of its own. Whatever the socket reads before the next good message is wrong."""
    peer, sock = b.call(Peer, a.address), a.socket()
    cases, delivered, dropped = list(fatal_frames(sock.name[1])), [], 0
    for number, (name, _, frames) in enumerate(cases):
        link = peer.connect()
        link.send_frames(frames)
        dropped += link.ends_within(2)
        link.close()
        link, good = peer.connect(), pattern(number, 5000)
        link.send_message(sock.name[1], good)
        while sock.receive().data != good:
            delivered.append(name)
        link.close()
    ksft_pr(f"delivered: {delivered}")
    figures(bad_frames=len(cases), connection_dropped=dropped, delivered=len(delivered))


def time_pauses(a, b, fault, kind=Ports, vlan=False, targets=(2, 1)):
    """Host a has the two ports. The fault is given each of the targets in turn."""
    ports = a.call(two_ports, kind, vlan)
    traffic, pauses = SteadyTraffic(a, b), []
    for port in targets * 3:
        ports.call(fault, port)
        pauses.append(traffic.longest_pause())
        # Lets all settle, so that each fault is timed alone.
        time.sleep(1)
        pauses[-1] = max(pauses[-1], traffic.longest_pause())
    figures(median_pause_s=statistics.median(pauses), longest_pause_s=max(pauses), messages=traffic.finish())


def move_router_before(a, b):
    time_pauses(a, b, router_before)


def move_router_after(a, b):
    time_pauses(a, b, router_after)


def move_router_at_once(a, b):
    time_pauses(a, b, router_at_once)


def move_vlan(a, b):
    time_pauses(a, b, router_after, vlan=True)


def move_bond(a, b):
    time_pauses(a, b, router_after, Bond)


def port_flaps(a, b):
    time_pauses(a, b, flap, targets=(1, 1))


def send_to_each(sock, names):
    for name in names:
        sock.send(name, b"x")


def receive_from_each_lane(sock):
    sock.set_patience(2 * LONG)
    for _ in range(LANES):
        sock.expect(b"x")


def storm(a, b):
    """An address moves that has 4,096 idle connections, and then each has a message to carry."""
    ports = a.call(two_ports)
    ports.reach("198.18.0.0/24")
    addresses = [f"198.18.0.{number + 1}" for number in range(4096 // LANES)]
    for address in addresses:
        b.add_address(f"{address}/32")
    sinks = [b.socket(address) for address in addresses]
    sources = [a.socket(tos=tos) for tos in range(LANES)]

    def use_each():
        for source in sources:
            source.call(send_to_each, [sink.name for sink in sinks])
        for sink in sinks:
            sink.call(receive_from_each_lane)
    use_each()
    probes = a.count("ib_connect_probes")
    seconds = timed(lambda: (ports.call(router_after, 2), use_each()))
    figures(seconds=seconds, probes=a.count("ib_connect_probes") - probes, reconnects=a.reconnects())


# The test peer takes b's port, which the C module cannot be unloaded to give up: it needs MODULE=mixed.
SCENARIOS = {loss: "", outage: "", device_deleted: "", simultaneous_connects: "", peer_reboots: "", bad_frames: "b",
             move_router_before: "", move_router_after: "", move_router_at_once: "a", move_vlan: "a",
             move_bond: "a", port_flaps: "a", storm: "ab"}


def main():
    names = [scenario.__name__ for scenario in SCENARIOS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", choices=names, help="all of them by default")
    chosen = parser.parse_args().scenarios or names
    tests = [registry.Test(scenario.__name__, scenario, 2, ours, NEEDS, {}, (ROUNDS + 1) * LONG)
             for scenario, ours in SCENARIOS.items() if scenario.__name__ in chosen]
    runner.run(runner.schedule(tests), {})


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Random faults under mixed traffic, for a given time. Needs GUESTS=2 RELAY=1 BUILD=test: see `make soak`."""
import argparse
import collections
import functools
import random
import time

from lib import registry, relay, runner
from lib.batches import Batches
from lib.checks import PATIENCE, check, during, figures
from lib.failover import ActivePort
from lib.ksft import ksft_pr
from lib.mr_pools import count_failures
from lib.testbed import Testbed
from lib.traffic import Traffic
from lib.uapi import KIB, Status

NEEDS = frozenset(["two guests", "can add ports", "relay", "test build"])
REPORT_SECONDS = 60


class Soak:
    """Each round starts a batch of RDMA, injects one kind of fault, and waits until everything moves again."""

    def __init__(self, a, b, seed):
        self.hosts, self.rng = (a, b), random.Random(seed)
        self.active = ActivePort(a, self.rng)
        # Pauses and short queues keep the readers close behind, so that a round takes no longer than its recovery.
        pace = {"patience": 10 * PATIENCE, "pause": 0.1}
        self.traffic = [Traffic(a, b, receive_buffer=128 * KIB, **pace),
                        Traffic(a, b, [64, 8, 2000], address="address6", tos=1, send_buffer=8 * KIB,
                                receive_buffer=8 * KIB, **pace)]
        self.batches = [Batches(a, b), Batches(b, a)]
        self.counts = collections.Counter()
        self.recoveries = []
        self.faults = {self.reset: 75, self.reset_both: 8, self.fail_a_step: 12, self.lose_packets: 3, self.outage: 1,
                       self.delete_device: 1, self.move_addresses: 6, self.flap: 2}

    def reset(self, host):
        host.reset()

    def reset_both(self, host):
        for _ in range(self.rng.randrange(2, 6)):
            self.rng.choice(self.hosts).reset()
            time.sleep(self.rng.uniform(0, 0.03))

    def fail_a_step(self, host):
        kind = self.rng.choice(("connect", "refill", "post", "register"))
        host.inject(f"{kind} {self.rng.randrange(1, 12)} {self.rng.randrange(1, 4)}")
        if kind == "connect":
            host.reset()
        elif kind == "register":
            target = self.target_of(host)
            target.owner.call(count_failures, target.remote.address, 12)
        time.sleep(0.2)
        host.disarm()

    def lose_packets(self, host):
        relay.impair(loss=self.rng.choice((1, 5, 20)), delay_ms=self.rng.choice((0, 10)))
        time.sleep(self.rng.uniform(0.2, 2))
        relay.heal()

    def outage(self, host):
        relay.impair(outage=1)
        time.sleep(self.rng.uniform(0.2, 8))
        relay.heal()

    def delete_device(self, host):
        owner = self.active if host is self.hosts[0] else host
        owner.delete_device()
        owner.add_device()

    def move_addresses(self, host):
        self.active.move()

    def flap(self, host):
        self.active.flap()

    def round(self):
        fault = self.rng.choices(list(self.faults), self.faults.values())[0]
        host, batches = self.rng.choice(self.hosts), self.rng.choice(self.batches)
        if fault in (self.move_addresses, self.flap):
            host = self.hosts[0]
        kills_keys = fault in (self.delete_device, self.move_addresses)
        with during(f"round {len(self.recoveries)}: {fault.__name__} on {host.role}"):
            batches.start()
            time.sleep(self.rng.uniform(0, 0.1))
            fault(host)
            start = time.monotonic()
            for traffic in self.traffic:
                traffic.advance()
            self.recoveries.append(time.monotonic() - start)
            gentle = fault != self.fail_a_step and not kills_keys
            batches.check((Status.SUCCESS, Status.DROPPED) if gentle else list(Status),
                          is_key_dead=kills_keys and batches.target is self.target_of(host))
            if kills_keys:
                self.register_again(host)
        self.counts[fault.__name__] += 1

    def target_of(self, owner):
        return self.batches[owner is self.hosts[0]].target

    def register_again(self, host):
        """A region stays with its device."""
        target = self.target_of(host)
        target.owner.free_mr(target.cookie)
        target.register()

    def report(self):
        times = sorted(self.recoveries)
        figures(**self.counts, reconnects=self.hosts[0].reconnects(),
                forced_reconnects=sum(host.count("ib_drop_reset") for host in self.hosts),
                faults_injected=sum(host.injected() for host in self.hosts),
                median_recovery_s=times[len(times) // 2], longest_recovery_s=times[-1])

    def finish(self):
        messages = sum(traffic.finish() for traffic in self.traffic)
        operations = sum((collections.Counter(batches.finish()) for batches in self.batches), collections.Counter())
        self.report()
        figures(messages=messages, **operations)


def check_logs():
    """The kernel keeps only the last few minutes' lines, and the limit on their number suits about one."""
    for role, guest in Testbed.current.guests.items():
        _, complaints = guest.check_log()
        check(not complaints, f"{role}'s kernel: {' '.join(complaints[:3])}")


def soak(kind, seed, seconds, a, b):
    ksft_pr(f"seed {seed}, {seconds} s")
    run, start, reports = kind(a, b, seed), time.monotonic(), 1
    while time.monotonic() < start + seconds:
        run.round()
        if time.monotonic() > start + reports * REPORT_SECONDS:
            reports += 1
            run.report()
            check_logs()
    run.finish()


def main(kind, needs, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=int, required=True, help="how long to go on")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32), help="repeats the choice of faults")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    test = registry.Test("soak", functools.partial(soak, kind, options.seed, options.seconds), 2, "ab", needs, {},
                         options.seconds + 15 * PATIENCE)
    runner.run(runner.schedule([test]), {})


if __name__ == "__main__":
    main(Soak, NEEDS, __doc__)

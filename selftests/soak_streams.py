#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""TCP connections that move to RDMA and return under random faults. See `make soak TRAFFIC=streams`."""
import collections
import random
import socket
import time

import soak
from lib import boot, moving, relay, sdp
from lib.checks import PATIENCE, SLOWDOWN, check, during, figures
from lib.failing_allocations import Injector, failing
from lib.failover import ActivePort
from lib.host import Host, one_for_each_kernel
from lib.stream_traffic import Duplex, await_no_connections
from lib.uapi import KIB

NEEDS = frozenset(["sdp", "test build", "nftables"])
# The longest back-off, and an offer that finds no answer.
RETURN_SECONDS = 90 * SLOWDOWN
COUNTERS = "moves", "returns", "rx_bytes", "rx_zero_copy_bytes", "tick_rescues"
BUFFERS = {}, {"SO_SNDBUF": 64 * KIB, "SO_RCVBUF": 32 * KIB, "TCP_NODELAY": 1}


class Soak:
    """Two connections last for the whole run, and one for each round. No byte may be lost, and no call may fail."""

    def __init__(self, a: Host, b: Host, seed: int) -> None:
        self.hosts, self.rng = (a, b), random.Random(seed)
        for host in self.hosts:
            host.sdp_tune(move_after_bytes=0, connect_timeout_ms=2000 * SLOWDOWN, return_timeout_ms=1000 * SLOWDOWN,
                          silent_host_ms=0)
        features = boot.features(boot.link())
        self.active = ActivePort(a, self.rng) if "can add ports" in features else None
        self.listeners = {host: [moving.listen(host, **options) for options in BUFFERS] for host in self.hosts}
        self.lasting = [self.connect(0, 0, pause=0.15), self.connect(1, 1, pause=0.15)]
        self.counts: collections.Counter[str] = collections.Counter()
        self.longest_pause = 0.0
        self.faults = {self.operator: 50, self.new_tos: 8, self.fail_a_step: 15, self.short_of_memory: 6,
                       self.stall: 3, self.delete_device: 3}
        if self.active:
            self.faults[self.move_addresses] = 6
        if "relay" in features:
            self.faults[self.lose_packets] = 3
        if "failslab" in features:
            self.injectors = {host: host.call(Injector, "failslab", "sdp") for host in self.hosts}
            self.faults[self.fail_allocations] = 15

    def connect(self, side: int, buffers: int, pause: float) -> Duplex:
        client, server = self.hosts[side], self.hosts[1 - side]
        ends = moving.join(client, self.listeners[server][buffers], **BUFFERS[buffers])
        for end in ends:
            end.limit_waits(self.rng.choice((0, 10 * PATIENCE)))
        # Writers that outran the kernel would leave little time for faults.
        return Duplex(*ends, writes=(*moving.WRITES, 300 * KIB), pause=pause * SLOWDOWN ** 2)

    def operator(self, host: Host) -> None:
        for _ in range(self.rng.randrange(1, 4)):
            host.sdp_return()
            time.sleep(self.rng.uniform(0, 0.08))

    def new_tos(self, _: Host) -> None:
        end = self.rng.choice(self.rng.choice(self.lasting).ends)
        end.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, self.rng.randrange(8) << 5)

    def fail_a_step(self, host: Host) -> None:
        kind = self.rng.choice(("connect", "refill", "post"))
        host.inject(f"{kind} {self.rng.randrange(1, 12)} {self.rng.randrange(1, 4)}")
        if kind == "connect":
            host.sdp_return()
        time.sleep(0.2)
        host.disarm()

    def short_of_memory(self, host: Host) -> None:
        limit = host.read(f"{sdp.SYSCTLS}/max_memory")
        host.sdp_tune(max_memory=self.rng.randrange(300 * KIB))
        time.sleep(self.rng.uniform(0.1, 1))
        host.sdp_tune(max_memory=limit)

    def fail_allocations(self, host: Host) -> None:
        with failing(self.injectors[host], "sdp", 30, 40):
            time.sleep(0.3)
            host.sdp_return()
            time.sleep(0.3)

    def stall(self, _: Host) -> None:
        with moving.rdma_blocked(*self.hosts):
            time.sleep(self.rng.uniform(0.2, 4))

    def lose_packets(self, _: Host) -> None:
        relay.impair(loss=self.rng.choice((1, 5, 20)), delay_ms=self.rng.choice((0, 10)))
        time.sleep(self.rng.uniform(0.2, 2))
        relay.heal()

    def delete_device(self, host: Host) -> None:
        owner = self.active if self.active and host is self.hosts[0] else host
        owner.delete_device()
        owner.add_device()

    def move_addresses(self, _: Host) -> None:
        assert self.active
        self.active.move()

    def round(self) -> None:
        fault = self.rng.choices(list(self.faults), list(self.faults.values()))[0]
        host = self.rng.choice(self.hosts)
        with during(f"round {self.counts['rounds']}: {fault.__name__} on {host.role}"):
            brief = self.connect(self.rng.randrange(2), self.rng.randrange(2), pause=self.rng.choice((0.002, 0.03)))
            time.sleep(self.rng.uniform(0, 0.4))
            # TCP itself never sends a FIN whose skb it could not allocate, and the injector would reach that one.
            if self.rng.random() < 0.3 and fault != self.fail_allocations:
                self.rng.choice(brief.writers).ask_to_stop()
            fault(host)
            start = time.monotonic()
            for traffic in self.lasting:
                traffic.advance(4 * PATIENCE)
            self.longest_pause = max(self.longest_pause, time.monotonic() - start)
            self.counts["bytes"] += brief.finish()
        self.counts.update([fault.__name__, "rounds"])

    def total(self, counter: str) -> int:
        return sum(host.sdp_count(counter) for host in one_for_each_kernel(*self.hosts))

    def report(self) -> None:
        figures(**self.counts, longest_pause_s=self.longest_pause,
                **{name: self.total(name) for name in COUNTERS})

    def finish(self) -> None:
        for traffic in self.lasting:
            moving.await_rdma(*traffic.ends, seconds=RETURN_SECONDS)
            self.counts["bytes"] += traffic.finish()
        await_no_connections(*self.hosts)
        self.report()
        check(self.total("returns"), "nothing has returned")


if __name__ == "__main__":
    soak.main(Soak, NEEDS, __doc__)

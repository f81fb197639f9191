# SPDX-License-Identifier: GPL-2.0
"""Steady checked traffic whose pauses are timed, and the ways to move an address under it."""
import random
import time

from .host import Host
from .ports import Ports, two_ports
from .rds_socket import Message, Socket
from .traffic import Flow, receive_stream

# How far the router is ahead of a move, or behind it.
ROUTER_LAG_SECONDS = 0.2


class Stopwatch:
    """Stands for a socket, and notes on it the longest time between two messages."""

    def __init__(self, sock: Socket) -> None:
        self.sock, self.last = sock, time.monotonic()

    def receive(self) -> Message:
        message, now = self.sock.receive(), time.monotonic()
        self.sock.__dict__.setdefault("pauses", []).append(now - self.last)
        self.last = now
        return message


def receive_timed(sock: Socket, *args: object) -> int:
    return receive_stream(Stopwatch(sock), *args)


def take_longest_pause(sock: Socket) -> float:
    return max(sock.__dict__.pop("pauses", [0]))


class TimedFlow(Flow):
    # Evenly spaced, since the sender's rest adds to each pause that is measured.
    burst = 1

    def start_reading(self) -> None:
        self.receiver = self.sink.start(receive_timed, self.source.name, self.seed, self.sizes)


class SteadyTraffic:
    """Small messages both ways, over IPv4 and over IPv6."""

    def __init__(self, a: Host, b: Host) -> None:
        self.flows = [TimedFlow(source.socket(address), sink.socket(address), [64, 1000], pause=0.02)
                      for address in ("address", "address6") for source, sink in ((a, b), (b, a))]
        self.longest_pause()

    def longest_pause(self) -> float:
        """Waits until every flow has moved on, and returns the seconds of the longest pause since the last call."""
        for flow in self.flows:
            flow.advance()
        return max(flow.sink.call(take_longest_pause) for flow in self.flows)

    def finish(self) -> int:
        return sum(flow.finish() for flow in self.flows)


def router_before(ports: Ports, port: int) -> None:
    ports.route(port)
    time.sleep(ROUTER_LAG_SECONDS)
    ports.move(port)


def router_after(ports: Ports, port: int) -> None:
    ports.move(port)
    time.sleep(ROUTER_LAG_SECONDS)
    ports.route(port)


def router_at_once(ports: Ports, port: int) -> None:
    ports.move(port)
    ports.route(port)


def flap(ports: Ports, port: int) -> None:
    ports.unplug(port)
    time.sleep(ROUTER_LAG_SECONDS)
    ports.plug_in(port)


class ActivePort:
    """Gives a host two ports, and remembers which has its addresses as random faults move them."""

    def __init__(self, host: Host, rng: random.Random) -> None:
        self.ports, self.port, self.rng = host.call(two_ports), 1, rng

    def move(self) -> None:
        self.port = 3 - self.port
        self.ports.call(self.rng.choice((router_before, router_after)), self.port)

    def flap(self) -> None:
        self.ports.call(flap, self.port)

    def delete_device(self) -> None:
        self.ports.delete_device(self.port)

    def add_device(self) -> None:
        self.ports.add_device(self.port)

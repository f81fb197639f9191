# SPDX-License-Identifier: GPL-2.0
"""Congestion maps: a full socket blocks its senders, and nobody else."""
import errno
import itertools
import socket
import time

from lib import uapi
from lib.checks import PATIENCE, check, check_equal, during, fails_with, wait_for
from lib.registry import test
from lib.traffic import Flow, numbered, ping_pong, reset_and_wait
from lib.uapi import KIB

# The first and last words of both pages of the map.
PORTS = 2, 32767, 32768, 65535
LENGTH = 3000


def congest(sock, to):
    """Sends until the port is reported congested, and returns how many messages went."""
    end, count = time.monotonic() + PATIENCE, 0
    while time.monotonic() < end:
        try:
            sock.send(to, numbered(1, count, LENGTH), flags=socket.MSG_DONTWAIT)
            count += 1
        except OSError as error:
            if error.errno == errno.ENOBUFS:
                return count
            check(error.errno == errno.EAGAIN, f"send: {error}")
        time.sleep(0.002)
    check(False, f"port {to[1]} is not congested after {count} messages")


def drain(sock, count):
    for number in range(count):
        sock.expect(numbered(1, number, LENGTH))


def send_blocking(sock, to):
    sock.send(to, b"woken")


def check_ports(a, b):
    # A port that the core chose at random could be one that is needed below.
    spare_ports = itertools.count(7000)
    sender = a.socket(port=next(spare_ports))
    for port in PORTS:
        with during(f"port {port}"):
            full = b.socket(port=port, receive_buffer=8 * KIB)
            count = sender.call(congest, full.name)
            blocked_before = a.count("cong_send_blocked")
            blocked = [a.socket(port=next(spare_ports)).start(send_blocking, full.name) for _ in range(2)]
            wait_for(lambda: a.count("cong_send_blocked") == blocked_before + 2, "both senders to block")
            for other in port ^ 1, port ^ 8, port ^ 256:
                neighbour = b.socket(port=other)
                sender.send(neighbour.name, b"free", flags=socket.MSG_DONTWAIT)
                neighbour.expect(b"free")
                neighbour.close()
            check(all(job.running() for job in blocked), "a sender got through to a congested port")
            full.call(drain, count)
            for job in blocked:
                job.result(PATIENCE)
                full.expect(b"woken")


@test()
def peer_ports(a, b):
    check_ports(a, b)


@test(tags=["sample-rxe"])
def own_ports(a):
    check_ports(a, a)


@test()
def monitor(a, b):
    sender, full = a.socket(), b.socket(port=5003, receive_buffer=8 * KIB)
    sender.set_option(uapi.CONG_MONITOR, 1)
    full.call(drain, sender.call(congest, full.name))
    check_equal(sender.congestion_update(), 1 << 5003 % 64, "the ports reported free")


@test()
def both_ways_under_load(a, b):
    flows = [Flow(source.socket(), sink.socket(receive_buffer=4 * KIB), [5000, 100], 150)
             for source, sink in ((a, b), (b, a))]
    for flow in flows:
        flow.finish()


@test(ours="any")
def across_reconnects(a, b):
    sender, full = a.socket(), b.socket(receive_buffer=8 * KIB)
    count = sender.call(congest, full.name)
    ours = a if a.ours else b
    reset_and_wait(ours)
    ping_pong(sender, b.socket())
    with fails_with(errno.ENOBUFS):
        sender.send(full.name, b"refused", flags=socket.MSG_DONTWAIT)
    blocked = sender.start(send_blocking, full.name)
    ours.reset()
    full.call(drain, count)
    blocked.result(PATIENCE)
    full.expect(b"woken")

# SPDX-License-Identifier: GPL-2.0
"""Removing and reloading the module, with the peer none the wiser."""
import errno
import time

from harness.checks import check, during, fails_with, figures, rounds, wait_for
from harness.registry import test
from harness.remote import Job
from harness.traffic import Traffic, connect, exchange, greet
from harness.uapi import KIB


def pour(sock, to):
    """Sends to a port that nobody reads, whether or not the connection is up."""
    job = Job.current()
    sock.set_patience(1)
    while not job.stopping.is_set():
        try:
            sock.send(to, bytes(1 + job.progress * 7001 % 30000))
            job.progress += 1
        except TimeoutError:
            pass
    sock.close()


@test(ours="a")
def refused_while_in_use(a):
    left, right = connect(a, a)
    with fails_with(errno.EAGAIN):
        a.unload()
    greet(left, right)


@test(ours="a", needs=["two guests"])
def while_the_peer_sends(a, b):
    pouring = b.socket(send_buffer=256 * KIB).start(pour, (a.address, 9))
    count = rounds(6 if b.ours else 2)
    for number in range(count):
        with during(f"round {number}"):
            received = a.count("ib_rx_cq_event")
            wait_for(lambda: a.count("ib_rx_cq_event") > received + 20, "the peer's traffic")
            a.unload()
            a.load()
    pouring.stop()
    exchange(*connect(a, b))
    figures(unloads=count)


def close_reset_and_unload(host, socks):
    for sock in socks:
        sock.close()
    host.reset()
    host.unload()


@test(ours="ab", needs=["two guests"])
def straight_after_a_drop(a, b):
    for number in range(rounds(4)):
        with during(f"round {number}"):
            traffic = Traffic(a, b)
            b.reset()
            traffic.advance()
            traffic.finish()
            a.call(close_reset_and_unload, [traffic.flows[0].source, traffic.flows[1].sink])
            a.load()


@test(ours="a", needs=["two guests"])
def while_connecting(a, b):
    absent = a.absent_neighbour()
    for pause in 0, 0.005, 0.02:
        sock = a.socket()
        for address in b.address, absent, a.address:
            sock.send((address, 9), b"never read")
        time.sleep(pause)
        sock.close()
        a.unload()
        a.load()
    exchange(*connect(a, b))


@test(ours="ab", needs=["two guests"])
def peer_counts_from_one_again(a, b):
    """b restarts, and its first messages are sent again after a drop: a must not take them for old ones."""
    left = a.socket()
    for number in range(rounds(4)):
        with during(f"round {number}"):
            right = b.socket()
            exchange(left, right, [100], 50)
            right.close()
            b.unload()
            b.load()
            right = b.socket()
            for message in range(8):
                right.send(left.name, b"%d" % message * 3000)
                b.reset()
            for message in range(8):
                left.expect(b"%d" % message * 3000)
            greet(left, right)
            right.close()
    check(a.reconnects() > 0, "nothing was dropped")

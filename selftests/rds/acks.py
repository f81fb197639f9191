# SPDX-License-Identifier: GPL-2.0
"""Acknowledgements, and sends that ask for no completion."""
from lib.checks import PATIENCE, check, during, wait_for
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.registry import test
from lib.traffic import Flow, connect, ping_pong
from lib.uapi import KIB

TAILS = 1, 15, 16, 17


@test()
def bare(a, b):
    """A small send buffer drains only by acks, and the receiver has no data to carry them."""
    sent, received = b.count("ib_ack_sent"), a.count("ib_ack_received")
    Flow(a.socket(send_buffer=8 * KIB), b.socket(), [1000], 200).finish()
    check(b.count("ib_ack_sent") > sent, "ib_ack_sent did not count")
    check(a.count("ib_ack_received") > received, "ib_ack_received did not count")


@test(needs=["two guests"])
def piggybacked(a, b):
    left, right = connect(a, b)
    before = b.count("ib_ack_sent")
    for _ in range(40):
        ping_pong(left, right)
        wait_for(lambda: a.unacknowledged() == 0, "the request to be acknowledged")
    bare = b.count("ib_ack_sent") - before
    check(bare < 40, f"{bare} bare acks for 40 answered requests")


@test(ours="ab", needs=["two guests"])
@ksft_variants([KsftNamedVariant("extended", 1), KsftNamedVariant("plain", 0)])
def asked_for_unless_grants_carry_them(a, b, extensions):
    a.tune(extensions=extensions)
    left, right = connect(a, b)
    before = b.count("recv_ack_required")
    # One at a time, since a sender that is running out of credits asks too. The core would ask for every ninth.
    for _ in range(200):
        left.send(right.name, b"one")
        right.expect(b"one")
    asked = b.count("recv_ack_required") - before
    check((asked < 10) == bool(extensions), f"{asked} acks were asked for")


def close(sock):
    sock.close()


def send_tail(a, b, count):
    left, right = a.socket(), b.socket()
    for number in range(count):
        left.send(right.name, b"%d" % number)
    for number in range(count):
        right.expect(b"%d" % number)
    return left


@test(ours="a")
def tail_lets_go(a, b):
    """Closing waits until the device has given back every message, signaled or not."""
    for count in TAILS:
        with during(f"{count} messages"):
            send_tail(a, b, count).start(close).result(PATIENCE)


@test(ours="ab")
def tail_is_acknowledged(a, b):
    for count in TAILS:
        send_tail(a, b, count)
        wait_for(lambda: a.unacknowledged() == 0, f"the last of {count} messages to be acknowledged")

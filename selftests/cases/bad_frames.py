# SPDX-License-Identifier: GPL-2.0
"""The test peer sends what no RDS host would."""
import random
import socket

from harness import wire
from harness.checks import check, check_equal, during, figures, rounds
from harness.pattern import pattern
from harness.peer import Peer
from harness.registry import test
from harness.uapi import KIB, MIB
from harness.victim import Victim
from harness.wire import FRAGMENT

PEER = {"ours": "ab", "needs": ["two guests"]}
FULL = b"\xbd" * FRAGMENT


def fatal_frames(port):
    good = {"sequence": 1 << 20, "sport": Peer.PORT, "dport": port}
    first = (FULL, good | {"length": 2 * FRAGMENT})
    whole = wire.frame(b"payload", **good)
    yield "no bytes", "short_frame", [b""]
    yield "one byte", "short_frame", [whole[:1]]
    yield "cut header", "short_frame", [whole[:wire.HEADER.size - 1]]
    yield "bad checksum", "bad_checksum", [whole[:7] + b"\x55" + whole[8:]]
    yield "bad checksum in a continuation", "bad_checksum", [first, wire.frame(FULL, checksum=1, **first[1])]
    yield "claims 1 MiB and a byte", "oversized_message", [(FULL, good | {"length": MIB + 1})]
    yield "claims 4 GiB", "oversized_message", [(FULL, good | {"length": 0xffffffff})]
    yield "header without its payload", "short_frame", [(b"", good | {"length": 100})]
    yield "short only fragment", "short_frame", [(FULL[:99], good | {"length": 100})]
    yield "short first fragment", "short_frame", [(FULL[:-1], first[1]), first]
    yield "short last fragment", "short_frame", [first, (FULL[:-1], first[1])]
    yield "longer than it claims", "long_frame", [(FULL[:100], good | {"length": 10})]
    for field in "sequence", "length", "sport", "dport":
        wrong = (FULL, first[1] | {field: first[1][field] ^ 1})
        yield f"continuation with another {field}", "bad_continuation", [first, wrong]
    # The device may notice these before the module can.
    yield "larger than a fragment", "", [(FULL + b"x", good)]
    yield "larger than any buffer", "", [(FULL * 50, good)]


@test(**PEER)
def dropped(a, b):
    victim = Victim(a, b)
    victim.check_fatal(fatal_frames(victim.port))
    check_equal(a.count("recv_drop_bad_checksum") - victim.counters["recv_drop_bad_checksum"], 2, "bad checksums")


@test(**PEER)
def module_reconnects_afterwards(a, b):
    victim = Victim(a, b)
    link = victim.peer.connect()
    victim.peer.listen()
    link.send_frames([b"short"])
    link.wait_for_end()
    link = victim.peer.next_request()
    check(link.accept(), "the module's own attempt did not complete")
    victim.check_delivery(link)


def survives(victim, link):
    """For frames that may be either ignored or fatal: returns a link that works."""
    if link.ends_within(0.3):
        link.close()
        return victim.peer.connect()
    return link


@test(**PEER)
def abandoned_message(a, b):
    """The connection ends in the middle of a message, which must not be joined to the next one."""
    victim = Victim(a, b)
    for _ in range(rounds(3)):
        link = victim.peer.connect()
        victim.check_delivery(link, 3 * FRAGMENT)
        link.send_frame(FULL, sequence=1 << 20, length=3 * FRAGMENT, sport=Peer.PORT, dport=victim.port)
        link.close()
    victim.check_delivery(victim.peer.connect(), 3 * FRAGMENT)


@test(**PEER)
def wrong_congestion_maps(a, b):
    """A map that says that every port is congested, at the wrong length, is not believed."""
    victim = Victim(a, b)
    link = victim.peer.connect()
    lengths = 1, 100, FRAGMENT, wire.MAP_BYTES - 8, wire.MAP_BYTES + 1, 3 * FRAGMENT
    for length in lengths:
        with during(f"{length} bytes"):
            link.send_frames(wire.fragments(b"\xff" * length, flags=wire.CONGESTION))
            link = survives(victim, link)
            sequence = victim.check_delivery(link)
            victim.sock.send(victim.peer.name, b"%d" % sequence, flags=socket.MSG_DONTWAIT)
            header, data = link.next_message()
            check_equal(data, b"%d" % sequence, "the module's message")
            link.send_message(victim.port, b"acknowledged", ack=header.sequence)
            victim.sock.expect(b"acknowledged")
    victim.check_bystanders()
    figures(bad_frames=len(lengths))


@test(**PEER, variants={"in_a_frame": [False], "in_private_data": [True]})
def ack_for_the_future(a, b, at_connect):
    """Messages sent after such an ack are still kept until they really are acknowledged."""
    victim = Victim(a, b)
    for ack in 1000, 1 << 63, (1 << 64) - 1:
        with during(f"ack {ack}"):
            link = victim.peer.connect(ack=ack) if at_connect else victim.peer.connect()
            if not at_connect:
                link.send_frame(ack=ack)
            link = survives(victim, link)
            victim.sock.send(victim.peer.name, b"kept")
            check_equal(link.next_message()[1], b"kept", "the message")
            link.close()
            link = victim.peer.connect()
            header, data = link.next_message()
            check_equal((data, header.flags & wire.RETRANSMITTED), (b"kept", wire.RETRANSMITTED), "the resent message")
            link.send_message(victim.port, b"acknowledged", ack=header.sequence)
            victim.sock.expect(b"acknowledged")
            link.close()
    victim.check_bystanders()


def grant_until_ended(link, frames):
    """Each is a message to an unbound port, so that the module has a reason to grant credits in return."""
    for sent in range(frames):
        if not link.send_frame(sequence=sent + 1, sport=Peer.PORT, dport=9, credit=255):
            return sent
    return frames


@test(**PEER)
def credits_beyond_counting(a, b):
    """Grants that add up to more than 16 bits."""
    a.tune(flow_control=1)
    victim = Victim(a, b)
    link = victim.peer.connect(credits=16)
    figures(grants_of_255=link.call(grant_until_ended, 300))
    link = survives(victim, link)
    victim.check_delivery(link)
    victim.sock.send(victim.peer.name, b"still sending")
    check_equal(link.next_message()[1], b"still sending", "the module's message")
    victim.check_bystanders()


def overrun(link, port, count):
    for number in range(count):
        frame = wire.frame(b"%d" % number, sequence=number + 1, sport=Peer.PORT, dport=port)
        if not link.send_bytes(frame, within_credits=False):
            return


@test(**PEER)
def sends_without_credits(a, b):
    a.tune(flow_control=1, max_recv_wr=8)
    victim = Victim(a, b)
    link = victim.peer.connect(credits=16)
    link.call(overrun, victim.port, 100)
    link.ends_within(0.3)
    link.close()
    link = victim.peer.connect()
    delivered = [message.data for message in victim.sock.pending()[0]]
    check_equal(delivered, [b"%d" % number for number in range(len(delivered))], "what was delivered")
    victim.check_delivery(link)
    victim.check_bystanders()


def send_noise(peer, seed, count, port):
    """Frames with good checksums and random fields, to a port other than the victim's. Returns the drops."""
    dice, link, drops = random.Random(seed), peer.connect(), 0
    for _ in range(count):
        size = dice.choice((0, 0, 1, 64, FRAGMENT - 1, FRAGMENT))
        fields = {"sequence": dice.getrandbits(dice.choice((2, 64))), "ack": dice.choice((0,) * 15 + (1 << 40,)),
                  "length": dice.choice((size,) * 12 + (0, wire.MAP_BYTES, MIB)), "sport": dice.choice((0, 1, 700)),
                  "dport": dice.choice((0, 1, port, port)), "flags": dice.choice((0, 0, 1, 2, dice.getrandbits(8))),
                  "padding": dice.randbytes(4), "extensions": bytes([dice.randrange(20)]) + dice.randbytes(15)}
        if not link.send_frame(pattern(seed, size), **fields):
            link.close()
            link, drops = peer.connect(), drops + 1
    link.close()
    return drops


@test(**PEER)
def noise(a, b):
    victim, count = Victim(a, b), rounds(150)
    listener = a.socket()
    drops = victim.peer.call(send_noise, 1, count, listener.name[1])
    for message in listener.pending()[0]:
        check_equal(message.data, pattern(1, len(message.data)), "a delivered payload")
    victim.check_delivery(victim.peer.connect(), 16 * KIB)
    victim.check_bystanders()
    figures(random_frames=count, reconnects=drops)

# SPDX-License-Identifier: GPL-2.0
"""The test peer sends what no RDS host would."""
import random
import socket

from lib import wire
from lib.checks import check, check_equal, during, figures, rounds
from lib.dut import Dut
from lib.fatal_frames import FULL, fatal_frames
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.pattern import pattern
from lib.peer import Peer
from lib.registry import test
from lib.uapi import KIB, MIB
from lib.wire import FRAGMENT

PEER = {"ours": "ab", "needs": ["two guests"]}


@test(**PEER)
def dropped(a, b):
    dut = Dut(a, b)
    dut.check_fatal(fatal_frames(dut.port))
    check_equal(a.count("recv_drop_bad_checksum") - dut.counters["recv_drop_bad_checksum"], 2, "bad checksums")


@test(**PEER)
def module_reconnects_afterwards(a, b):
    dut = Dut(a, b)
    link = dut.peer.connect()
    dut.peer.listen()
    link.send_frames([b"short"])
    link.wait_for_end()
    link = dut.peer.next_request()
    check(link.accept(), "the module's own attempt did not complete")
    dut.check_delivery(link)


def survives(dut, link):
    """For frames that may be either ignored or fatal: returns a link that works."""
    if link.ends_within(0.3):
        link.close()
        return dut.peer.connect()
    return link


@test(**PEER)
def abandoned_message(a, b):
    """The connection ends in the middle of a message, which must not be joined to the next one."""
    dut = Dut(a, b)
    for _ in range(rounds(3)):
        link = dut.peer.connect()
        dut.check_delivery(link, 3 * FRAGMENT)
        link.send_frame(FULL, sequence=1 << 20, length=3 * FRAGMENT, sport=Peer.PORT, dport=dut.port)
        link.close()
    dut.check_delivery(dut.peer.connect(), 3 * FRAGMENT)


@test(**PEER)
def wrong_congestion_maps(a, b):
    """A map that says that every port is congested, at the wrong length, is not believed."""
    dut = Dut(a, b)
    link = dut.peer.connect()
    lengths = 1, 100, FRAGMENT, wire.MAP_BYTES - 8, wire.MAP_BYTES + 1, 3 * FRAGMENT
    for length in lengths:
        with during(f"{length} bytes"):
            link.send_frames(wire.fragments(b"\xff" * length, flags=wire.CONGESTION))
            link = survives(dut, link)
            sequence = dut.check_delivery(link)
            dut.sock.send(dut.peer.name, b"%d" % sequence, flags=socket.MSG_DONTWAIT)
            header, data = link.next_message()
            check_equal(data, b"%d" % sequence, "the module's message")
            link.send_message(dut.port, b"acknowledged", ack=header.sequence)
            dut.sock.expect(b"acknowledged")
    dut.check_bystanders()
    figures(bad_frames=len(lengths))


@test(**PEER)
@ksft_variants([KsftNamedVariant("in_a_frame", False), KsftNamedVariant("in_private_data", True)])
def ack_for_the_future(a, b, at_connect):
    """Messages sent after such an ack are still kept until they really are acknowledged."""
    dut = Dut(a, b)
    for ack in 1000, 1 << 63, (1 << 64) - 1:
        with during(f"ack {ack}"):
            link = dut.peer.connect(ack=ack) if at_connect else dut.peer.connect()
            if not at_connect:
                link.send_frame(ack=ack)
            link = survives(dut, link)
            dut.sock.send(dut.peer.name, b"kept")
            check_equal(link.next_message()[1], b"kept", "the message")
            link.close()
            link = dut.peer.connect()
            header, data = link.next_message()
            check_equal((data, header.flags & wire.RETRANSMITTED), (b"kept", wire.RETRANSMITTED), "the resent message")
            link.send_message(dut.port, b"acknowledged", ack=header.sequence)
            dut.sock.expect(b"acknowledged")
            link.close()
    dut.check_bystanders()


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
    dut = Dut(a, b)
    link = dut.peer.connect(credits=16)
    figures(grants_of_255=link.call(grant_until_ended, 300))
    link = survives(dut, link)
    dut.check_delivery(link)
    dut.sock.send(dut.peer.name, b"still sending")
    check_equal(link.next_message()[1], b"still sending", "the module's message")
    dut.check_bystanders()


def overrun(link, port, count):
    for number in range(count):
        frame = wire.frame(b"%d" % number, sequence=number + 1, sport=Peer.PORT, dport=port)
        if not link.send_bytes(frame, within_credits=False):
            return


@test(**PEER)
def sends_without_credits(a, b):
    a.tune(flow_control=1, max_recv_wr=8)
    dut = Dut(a, b)
    link = dut.peer.connect(credits=16)
    link.call(overrun, dut.port, 100)
    link.ends_within(0.3)
    link.close()
    link = dut.peer.connect()
    delivered = [message.data for message in dut.sock.pending()[0]]
    check(delivered, "not even the frames that had credits were delivered")
    check_equal(delivered, [b"%d" % number for number in range(len(delivered))], "what was delivered")
    dut.check_delivery(link)
    dut.check_bystanders()


def send_noise(peer, seed, count, port):
    """Frames with good checksums and random fields, to a port other than that of the DUT. Returns the drops."""
    rng, link, drops = random.Random(seed), peer.connect(), 0
    for _ in range(count):
        size = rng.choice((0, 0, 1, 64, FRAGMENT - 1, FRAGMENT))
        fields = {"sequence": rng.getrandbits(rng.choice((2, 64))), "ack": rng.choice((0,) * 15 + (1 << 40,)),
                  "length": rng.choice((size,) * 12 + (0, wire.MAP_BYTES, MIB)), "sport": rng.choice((0, 1, 700)),
                  "dport": rng.choice((0, 1, port, port)), "flags": rng.choice((0, 0, 1, 2, rng.getrandbits(8))),
                  "padding": rng.randbytes(4), "extensions": bytes([rng.randrange(20)]) + rng.randbytes(15)}
        if not link.send_frame(pattern(seed, size), **fields):
            link.close()
            link, drops = peer.connect(), drops + 1
    link.close()
    return drops


@test(**PEER)
def noise(a, b):
    dut, count = Dut(a, b), rounds(150)
    listener = a.socket()
    drops = dut.peer.call(send_noise, 1, count, listener.name[1])
    messages, _ = listener.pending()
    check(messages, "no frame of the noise was delivered")
    for message in messages:
        check_equal(message.data, pattern(1, len(message.data)), "a delivered payload")
    dut.check_delivery(dut.peer.connect(), 16 * KIB)
    dut.check_bystanders()
    figures(random_frames=count, reconnects=drops)

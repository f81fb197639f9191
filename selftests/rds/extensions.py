# SPDX-License-Identifier: GPL-2.0
"""The negotiated extensions of docs/wire.md: between two of ours, and used or abused by the test peer."""
import time

from lib import wire
from lib.checks import check, check_equal, during, figures, rounds, wait_for
from lib.dut import Dut
from lib.pattern import pattern
from lib.peer import RECEIVES, Peer
from lib.registry import test
from lib.traffic import Flow, Traffic, connect, exchange, wait_for_older_connections
from lib.uapi import KIB
from lib.wire import FILL, HEARTBEAT, HELLO, INCARNATION, LARGE_FRAGMENTS, PACK, WINDOW

PEER = {"ours": "ab", "needs": ["two guests"]}
NAMES = {PACK: "pack", WINDOW: "window", HEARTBEAT: "heartbeat", INCARNATION: "incarnation",
         LARGE_FRAGMENTS: "large_fragments"}
ALL = sum(NAMES)
FIRST_WINDOW = 3


def agreed(host, far):
    words = host.debugfs_connection(far.address)["features"].split(",")
    return sum(bit for bit, name in NAMES.items() if name in words)


def connect_with(dut, extensions, fragment_log2=12, **options):
    marker = wire.marker(extensions, fragment_log2, RECEIVES - 2)
    return dut.peer.connect(major=4, minor=1, marker=marker, **options)


@test(ours="ab", needs=["two guests"], seconds=240)
def any_subset(a, b):
    for mask in 0, *NAMES, *(ALL - bit for bit in NAMES), ALL:
        with during(f"mask {mask}"):
            (a if mask % 2 else b).tune(extension_mask=mask)
            (b if mask % 2 else a).tune(extension_mask=ALL)
            ends = connect(a, b)
            check_equal((agreed(a, b), agreed(b, a)), (mask, mask), "extensions agreed")
            exchange(*ends, [64] * 20 + [70000, 0, 5000])


@test(ours="ab", needs=["two guests"])
def switched_off_at_one_end(a, b):
    b.tune(extensions=0)
    traffic = Traffic(a, b)
    for host in a, b:
        host.reset()
        traffic.advance()
        check_equal((agreed(a, b), a.debugfs_connection(b.address)["fragment"]), (0, "4096"), "what was agreed")
    traffic.finish()


@test(ours="a only")
def none_with_the_c_module(a, b):
    exchange(*connect(a, b))
    check_equal(agreed(a, b), 0, "extensions agreed")


@test(**PEER)
def negotiation(a, b):
    dut = Dut(a, b)
    answer = connect_with(dut, 0x60 | PACK | HEARTBEAT).their_offer()
    check_equal(answer.marker[:2], bytes([wire.MARKER, PACK | HEARTBEAT]), "the answer to known and unknown bits")
    answer = connect_with(dut, 0x80 | PACK, tos=3).their_offer()
    check_equal(answer.marker[1], 0x80 | PACK, "the answer to may_discard")
    for marker in wire.marker(LARGE_FRAGMENTS, 11), wire.marker(LARGE_FRAGMENTS, 64), wire.marker(WINDOW, 12, 1):
        with during(f"marker {marker.hex()}"):
            dut.check_refused("malformed", major=4, minor=1, marker=marker, tos=1)
    a.tune(extensions=0)
    link = connect_with(dut, ALL, tos=2)
    check_equal(link.their_offer().marker, bytes(4), "the answer with extensions off")
    dut.check_delivery(link)


@test(**PEER)
def fragment_sizes(a, b):
    dut = Dut(a, b)
    offers = [(8 * KIB, {"fragment": 8 * KIB}), (16 * KIB, {"fragment": 16 * KIB}), (4 * KIB, {"fragment": 12 * KIB}),
              (8 * KIB, {"marker": wire.marker(LARGE_FRAGMENTS, 13)})]
    for tos, (size, fields) in enumerate(offers):
        with during(fields):
            link, data = dut.peer.connect(major=4, minor=1, tos=tos, **fields), pattern(tos, 2 * size + 5)
            link.send_message(dut.port, data, size)
            dut.sock.expect(data)
            a.socket(tos=tos).send(dut.peer.name, data)
            check_equal(link.next_message()[1], data, "the module's message")
            lengths = [len(payload) for header, payload in link.received_frames() if header.dport]
            check_equal(lengths, [size, size, 5], "its fragments")


def send_burst(sock, to, count):
    for number in range(count):
        sock.send(to, b"%d" % number)


@test(**PEER)
def packs(a, b):
    dut = Dut(a, b)
    link = connect_with(dut, PACK)
    messages = [b"", b"x", pattern(1, 1000), b"last"]
    link.send_frame(b"".join(wire.record(number, Peer.PORT, dut.port, data)
                             for number, data in enumerate(messages, 1)), flags=wire.PACKED)
    for data in messages:
        dut.sock.expect(data, dut.peer.name)
    # The peer has fewer receives than this and reposts none meanwhile, so messages pile up behind the first.
    count = 3 * RECEIVES
    dut.sock.call(send_burst, dut.peer.name, count)
    for number in range(count):
        check_equal(link.next_message()[1], b"%d" % number, "the module's message")
        link.send_frame()
    packed = sum(header.flags & wire.PACKED > 0 for header, _ in link.received_frames())
    check(packed > 0, "the module sent no pack")


def bad_packs(port):
    def pack(data, **fields):
        return data, {"flags": wire.PACKED} | fields
    record = wire.record(1 << 20, Peer.PORT, port, b"must not arrive")
    begun = wire.fragments(bytes(2 * wire.FRAGMENT), sequence=1 << 19, sport=Peer.PORT, dport=port)[0]
    yield "empty", "bad_pack", [pack(b"")]
    yield "cut record", "bad_pack", [pack(record[:wire.RECORD.size - 1])]
    yield "record overruns", "bad_pack", [pack(record[:-1])]
    yield "congestion flag", "bad_pack", [pack(wire.record(1 << 20, Peer.PORT, port, b"x", wire.CONGESTION))]
    yield "claims two fragments", "short_frame", [pack(record.ljust(wire.FRAGMENT, b"\0"), length=2 * wire.FRAGMENT)]
    yield "shorter than it claims", "short_frame", [pack(record, length=len(record) + 1)]
    yield "inside a message", "bad_continuation", [begun, pack(record)]


@test(**PEER)
def broken_packs(a, b):
    dut = Dut(a, b)
    dut.check_fatal(bad_packs(dut.port), lambda: connect_with(dut, PACK))


def connect_as(dut, incarnation):
    link = connect_with(dut, INCARNATION, speak_first=False)
    link.send_frames([wire.control(HELLO, incarnation)])
    return link


@test(**PEER)
def broken_control_frames(a, b):
    dut = Dut(a, b)
    cases = {"second Hello": wire.control(HELLO, 7), "unknown kind": wire.control(99, 0),
             "Fill without the window": wire.control(FILL, 1), "with data": wire.control(HELLO, 7, b"data")}
    dut.check_fatal([(name, "bad_control", [frame]) for name, frame in cases.items()], lambda: connect_as(dut, 7))
    link = connect_with(dut, INCARNATION, speak_first=False)
    link.send_frame(b"before Hello", sequence=1 << 20, sport=Peer.PORT, dport=dut.port)
    link.wait_for_end()
    dut.sock.expect_nothing()


@test(**PEER)
def incarnations(a, b):
    """A low number sent again is a duplicate from the same incarnation, and a new message from another."""
    dut = Dut(a, b)
    for incarnation, sequence, data in (7, 50, b"first"), (7, 1, None), (8, 1, b"after the restart"):
        link = connect_as(dut, incarnation)
        link.send_message(dut.port, data or b"duplicate", sequence=sequence, flags=wire.RETRANSMITTED)
        link.send_message(dut.port, b"next", sequence=sequence + 50)
        for expected in filter(None, (data, b"next")):
            dut.sock.expect(expected)
        link.close()


@test(**PEER)
def fill(a, b):
    dut = Dut(a, b)
    link = connect_with(dut, WINDOW)
    dut.check_delivery(link, 100)
    for wanted in 5, 65535, (1 << 64) - 1:
        before = len(link.received_frames())
        link.send_frames([wire.control(FILL, wanted)])
        ended = link.ends_within(1)
        frames = link.received_frames()[before:]
        check(len(frames) <= RECEIVES, f"{len(frames)} frames came for a Fill of {wanted}, more than were granted")
        check(wanted > 5 or (len(frames) >= 5 and not ended), f"{len(frames)} frames came for a Fill of 5")
    link.close()
    dut.check_delivery(connect_with(dut, WINDOW))
    dut.check_bystanders()


def posted(host, far):
    return int(host.debugfs_connection(far.address)["recv_ring"].split("/")[0])


@test(ours="ab", needs=["two guests"])
def window_follows_the_load(a, b):
    ends = connect(a, b)
    flow = Flow(*ends, [256 * KIB])
    wait_for(lambda: posted(b, a) > FIRST_WINDOW, "the window to grow")
    busy = int(b.debugfs_connection(a.address)["memory"])
    flow.finish()
    wait_for(lambda: posted(b, a) <= FIRST_WINDOW, "the window to shrink")
    figures(busy_kib=busy // KIB, idle_kib=int(b.debugfs_connection(a.address)["memory"]) // KIB)
    exchange(*ends, count=rounds(24))


@test(ours="ab", needs=["two guests"])
def a_trickle_reuses_its_buffers(a, b):
    """The messages stay unread, so a chunk that one took could not come back through the pool."""
    drips, chunks_of_a_buffer = 40, 8
    # The window may grow at any time, but now only by one buffer.
    b.tune(max_recv_wr=FIRST_WINDOW + 1)
    left, right = connect(a, b)
    allocated, queued = b.count("ib_rx_total_frags"), b.count("recv_queued")
    for sent in range(1, drips + 1):
        left.send(right.name, b"drip")
        wait_for(lambda: b.count("recv_queued") - queued >= sent, "the message to arrive")
    allocated = b.count("ib_rx_total_frags") - allocated
    check(allocated <= chunks_of_a_buffer, f"{allocated} chunks were allocated for {drips} short messages")
    for _ in range(drips):
        right.expect(b"drip")


def completions_while_idle(host):
    """Over more than the heartbeat's period, once the last ack has gone."""
    time.sleep(1)
    before = host.count("ib_tx_cq_event")
    time.sleep(3)
    return host.count("ib_tx_cq_event") - before


@test(ours="a", needs=["two guests"])
def heartbeat_only_if_agreed(a, b):
    ends = connect(a, b)
    wait_for_older_connections(a, b)
    resets = a.drops(b.address)
    probes = a.call(completions_while_idle)
    check(probes > 0 if b.ours else probes == 0, f"{probes} completions on an idle connection")
    check_equal(a.drops(b.address), resets, "reconnects")
    exchange(*ends)

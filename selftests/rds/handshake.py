# SPDX-License-Identifier: GPL-2.0
"""Connection set-up, seen and disturbed by the test peer."""
import struct
import time

from lib import wire
from lib.checks import RECOVERY_SECONDS, check, check_equal, during, figures, rounds, wait_for
from lib.dut import Dut
from lib.kernel_log import KernelLog
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.module import PARAMETERS
from lib.pattern import pattern
from lib.registry import test

PEER = {"ours": "ab", "needs": ["two guests"]}
CAP = 6


@test(**PEER)
def versions(a, b):
    dut = Dut(a, b)
    for tos, (major, minor, minors) in enumerate([(3, 1, 3), (4, 0, 1), (4, 1, 3)]):
        with during(f"version {major}.{minor}"):
            link = dut.peer.connect(major=major, minor=minor, minors=minors, tos=tos)
            answer = link.their_offer()
            check_equal((answer.source, answer.target, answer.major, answer.minor, answer.tos),
                        (a.address, b.address, major, minor, tos), "the answer")
            dut.check_delivery(link)
            check_equal(a.debugfs_connection(b.address, tos)["version"], f"{major}.{minor}", "version in debugfs")


@test(**PEER)
def unsupported_versions(a, b):
    dut = Dut(a, b)
    kept = dut.peer.connect()
    for major, minor, minors in (3, 0, 1), (2, 0, 3), (5, 0, 3), (4, 2, 4), (255, 255, 0xffff):
        with during(f"version {major}.{minor}"):
            dut.check_refused("version", major=major, minor=minor, minors=minors, tos=1)
    check_equal(len(a.connections(b.address)), 1, "connections to the peer")
    dut.check_delivery(kept)
    dut.check_bystanders()


@test(**PEER)
def unsupported_version_in_the_answer(a, b):
    dut = Dut(a, b)
    dut.peer.listen()
    dut.sock.send(dut.peer.name, b"queued")
    for major, minor in (3, 0), (9, 9):
        with during(f"version {major}.{minor}"):
            link = dut.peer.next_request()
            link.accept(major=major, minor=minor)
            link.wait_for_end()
            check_equal(link.received_frames(), [], "frames sent in an unknown version")
    link = dut.peer.next_request()
    link.accept()
    check_equal(link.next_message()[1], b"queued", "the message")
    dut.check_bystanders()


@test(**PEER)
@ksft_variants([KsftNamedVariant("ipv4", "address", "10.87.2.9"), KsftNamedVariant("ipv6", "address6", "fd7e:57::9")])
def forged_addresses(a, b, family, stranger):
    """A forged request must not take over, or even disturb, the connection that it names."""
    dut = Dut(a, b, family)
    kept = dut.peer.connect()
    here, there = getattr(a, family), getattr(b, family)
    connections = len(a.connections())
    for source, target in (stranger, here), (there, stranger), (here, there), (here, here):
        with during(f"from {source} to {target}"):
            dut.check_refused("address", source=source, target=target)
    dut.check_refused("address", source=here, target=here, tos=200)
    check_equal(len(a.connections()), connections, "connections")
    dut.check_delivery(kept)
    dut.check_bystanders()


@test(**PEER)
def odd_private_data(a, b):
    dut = Dut(a, b)
    good = wire.pack_offer(dut.peer.offer())
    for data in b"", good[:1], good[:7], bytes(32), b"\xff" * 56, pattern(1, 56):
        with during(f"private data {data.hex()}"):
            dut.check_refused("", data=data)
    check_equal(a.connections(b.address), [], "connections to the peer")
    for tos, fields in enumerate([{"serial": 0xff}, {"fragment": 1}, {"fragment": 0xffff}, {"marker": b"\xff" * 4},
                                  {"credits": 0xffffffff}]):
        with during(fields):
            dut.check_delivery(dut.peer.connect(tos=tos, **fields))
    dut.check_bystanders()


@test(**PEER)
def odd_reject_data(a, b):
    dut = Dut(a, b)
    dut.peer.listen()
    a.change("/proc/sys/net/rds/reconnect_max_delay_ms", 50)
    dut.sock.send(dut.peer.name, b"queued")
    reasons = [b"", b"\1", b"\2\0\0", *(struct.pack(order, value) for order, value in
               (("=i", 0), ("=i", 1), ("=i", 2), ("=i", -111), ("=i", 0x7fffffff), (">i", 1))), b"\xff" * 100]
    for data in reasons:
        with during(f"the attempt before a rejection with {data.hex()}"):
            dut.peer.next_request().reject(data)
    link = dut.peer.next_request()
    check(link.accept(), "the connection did not come up")
    check_equal(link.next_message()[1], b"queued", "the message")
    dut.check_delivery(link)
    check_equal(sum(header.length == 6 for header, _ in link.received_frames()), 1, "copies of the message")
    figures(rejections=len(reasons))


@test(**PEER)
def acks_in_private_data(a, b):
    """Each end tells the other what it has received, and only the rest is sent again."""
    dut = Dut(a, b)
    link = dut.peer.connect()
    received = dut.check_delivery(link)
    for data in b"one", b"two", b"three":
        dut.sock.send(dut.peer.name, data)
    sequences = [link.next_message()[0].sequence for _ in range(3)]
    link.close()
    link = dut.peer.connect(ack=sequences[1])
    check_equal(link.their_offer().ack, received, "the module's ack")
    header, data = link.next_message()
    check_equal((header.sequence, data), (sequences[2], b"three"), "the first message sent again")
    link.send_message(dut.port, b"old", sequence=received, flags=wire.RETRANSMITTED)
    dut.check_delivery(link)


@test(**PEER)
def credits_are_obeyed(a, b):
    """The module sends no more frames than it was granted, keeps the last, and goes on when granted more."""
    a.tune(flow_control=1)
    dut = Dut(a, b)
    link = dut.peer.connect(credits=6, speak_first=False)
    check(link.their_offer().credits > 0, "no credits in the answer")
    link.send_frames([wire.frame()])
    for number in range(10):
        dut.sock.send(dut.peer.name, b"%d" % number)
    wait_for(lambda: a.count("ib_tx_throttle"), "the sender to be throttled")
    link.ends_within(0.5)
    frames = link.received_frames()
    carrying = sum(bool(header.length) for header, _ in frames)
    check(len(frames) <= 6 and carrying <= 5, f"{len(frames)} frames, {carrying} of them with data, on 6 credits")
    link.send_frames([wire.frame(credit=14)])
    check_equal([link.next_message()[1] for _ in range(10)], [b"%d" % number for number in range(10)], "messages")


@test(**PEER)
def plain_wire_for_a_plain_peer(a, b):
    """A peer that offers no extension gets only frames that the C module could have sent."""
    dut = Dut(a, b)
    link = dut.peer.connect()
    answer = link.their_offer()
    check_equal((answer.serial, answer.fragment, answer.marker), (0, 0, bytes(4)), "reserved fields of the answer")
    check_equal(answer.credits > 0, a.link == "siw", "credits in the answer")
    messages = [pattern(length, length) for length in (10, 20, 30, 0, 3 * wire.FRAGMENT + 1, 40)]
    for data in messages:
        dut.sock.send(dut.peer.name, data)
    check_equal([link.next_message()[1] for _ in messages], messages, "messages")
    link.wait_for_ack(link.send_message(dut.port, b"ack me", flags=wire.ACK_REQUIRED))
    for header, payload in link.received_frames():
        check(len(payload) <= wire.FRAGMENT and header.flags < 8 and header.padding == bytes(4), f"{header}")
        check(header.flags == wire.CONGESTION or not header.flags & wire.CONGESTION, f"{header}")


@test(**PEER)
def stale_connection(a, b):
    """The peer has forgotten a connection that the module believes is up."""
    dut = Dut(a, b)
    old = dut.peer.connect()
    dut.check_delivery(old)
    dut.check_delivery(dut.peer.connect())
    old.wait_for_end()
    check(a.count("ib_listen_closed_stale") > 0, "ib_listen_closed_stale did not count")


@test(**PEER)
@ksft_variants([KsftNamedVariant("lower_address", 1), KsftNamedVariant("higher_address", -1)])
def yields_to_a_plain_peer(a, b, order):
    """The C module refuses every request while its own is pending, so ours must give way."""
    dut = Dut(*(a, b)[::order])
    dut.peer.listen()
    dut.sock.send(dut.peer.name, b"queued")
    dut.peer.next_request()
    check_equal(dut.peer.connect().next_message()[1], b"queued", "the message")
    check(dut.host.count("ib_connect_raced") > 0, "ib_connect_raced did not count")


@test(**PEER)
def request_that_was_given_up(a, b):
    """It may come after the reply or the request that took its place, and must leave that connection alone."""
    dut, marked = Dut(a, b), {"marker": wire.marker(0)}
    dut.peer.listen()
    dut.sock.send(dut.peer.name, b"queued")
    link = dut.peer.next_request()
    check(link.accept(serial=9, **marked), "the connection did not come up")
    check_equal(link.next_message()[1], b"queued", "the message")
    for latest in 9, 10:
        for serial in latest, latest - 3:
            with during(f"request {serial} after {latest}"):
                dut.check_refused("raced", serial=serial, **marked)
                dut.check_delivery(link)
        old, link = link, dut.peer.attempt(serial=latest + 1, **marked)
        check(link.their_offer(), "a later request was refused")
        dut.check_delivery(link)
        old.wait_for_end()
    dut.check_bystanders()


@test(**PEER)
def reply_names_the_request_given_up(a, b):
    """The module has the higher address here, and so yields."""
    dut = Dut(b, a)
    dut.peer.listen()
    dut.sock.send(dut.peer.name, b"queued")
    first = dut.peer.next_request()
    first.reject(b"")
    serial = dut.peer.next_request().their_offer().serial
    check_equal(serial, first.their_offer().serial % 255 + 1, "the second request's number")
    link = dut.peer.connect(marker=wire.marker(0))
    check_equal(link.their_offer().serial, serial, "the number in the reply")
    check_equal(link.next_message()[1], b"queued", "the message")


@test(**PEER)
def request_left_unanswered(a, b):
    """The module gives up on its own attempt and makes another."""
    dut = Dut(a, b)
    dut.peer.listen()
    dut.sock.send(dut.peer.name, b"queued")
    dut.peer.next_request()
    start = time.monotonic()
    link = dut.peer.next_request(RECOVERY_SECONDS)
    figures(seconds_to_next_attempt=time.monotonic() - start)
    check(link.accept(), "the second attempt did not complete")
    check_equal(link.next_message()[1], b"queued", "the message")
    dut.check_bystanders()


@test(**PEER)
def request_then_silence(a, b):
    """The peer never finishes its first attempt, which gives way to its second."""
    dut = Dut(a, b)
    dut.peer.request()
    wait_for(lambda: a.connections(b.address), "the request to arrive")
    start = time.monotonic()
    dut.check_delivery(dut.peer.connect())
    seconds = time.monotonic() - start
    figures(seconds_to_connect=seconds)
    check(seconds < RECOVERY_SECONDS, f"the second attempt took {seconds:.1f} s")
    dut.check_bystanders()


@test(**PEER)
def open_connections_are_limited(a, b):
    dut, limit, log = Dut(a, b), f"{PARAMETERS}/max_peer_connections", KernelLog()
    # The passive half of the bystanders' connection may count as made by a peer.
    a.write(limit, CAP)
    links = [link for tos in range(CAP + 1) if (link := dut.peer.attempt(tos=tos)).their_offer()]
    check(CAP - 1 <= len(links) <= CAP, f"{len(links)} connections were accepted")
    dut.check_refused("peer_limit", tos=50)
    links.pop(0).close()
    wait_for(lambda: a.debugfs_connection(b.address)["qp"] == "0", "the connection to end")
    links.append(dut.peer.connect(tos=51))
    # It is known, and so is refused by its own worker.
    wait_for(lambda: a.debugfs_connection(b.address)["state"] == "down", "the connection to be given up")
    dut.check_refused("peer_limit", tos=0)
    a.write(limit, CAP + 1)
    dut.check_delivery(dut.peer.connect(tos=0))
    check_equal(sum("max_peer_connections" in line for _, line in log.take()), 1, "lines in the log")


@test(**PEER, parameters={"max_known_connections": CAP})
def connection_cap(a, b):
    dut = Dut(a, b)
    # The passive half of the bystanders' connection may count as made by a peer.
    links = [dut.peer.connect(tos=tos) for tos in range(CAP - 1)]
    dut.peer.attempt(tos=CAP - 1)
    for tos in range(CAP, CAP + 4):
        dut.check_refused("peer_limit", tos=tos)
    check(len(a.connections(b.address)) <= CAP, "the cap was passed")
    links[0].close()
    dut.check_delivery(dut.peer.connect(tos=0))
    dut.peer.listen()
    a.socket(tos=99).send(dut.peer.name, b"our own are not capped")
    while (link := dut.peer.next_request()).their_offer().tos != 99:
        link.reject(b"")
    link.accept()
    check_equal(link.next_message()[1], b"our own are not capped", "the message")
    dut.check_bystanders()


def flood(peer, count):
    """Requests on every lane, up to 16 at a time, each abandoned at whatever stage it has reached."""
    pending = []
    for number in range(count):
        pending.append(peer.request(receives=1, tos=number % 199))
        if len(pending) > number % 16:
            pending.pop(0).close()
    for link in pending:
        link.close()


@test(**PEER, parameters={"max_known_connections": CAP})
def flood_of_requests(a, b):
    dut, count = Dut(a, b), rounds(150)
    # Which lanes of the flood fill the cap is chance, so the one that is used afterwards is made first.
    dut.peer.connect(tos=0).close()
    dut.peer.call(flood, count)
    check(len(a.connections(b.address)) <= CAP, "the cap was passed")
    wait_for(lambda: a.rdma_resources()[f"{a.device} qp"] <= CAP + 3, "the abandoned queue pairs to be destroyed")
    dut.check_delivery(dut.peer.connect(tos=0))
    dut.check_bystanders()
    figures(requests=count, rejected=a.count("ib_reject_"))

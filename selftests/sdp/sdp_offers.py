# SPDX-License-Identifier: GPL-2.0
"""Host a against the test peer, which has the other end of a TCP connection and moves it rightly and wrongly."""
import errno
import socket
import time
from typing import Any

from lib import moving, verbs
from lib.checks import check, check_equal, during, fails_with, wait_for
from lib.host import Host
from lib.pattern import check_bytes, pattern
from lib.registry import test
from lib.sdp_offer import (ANSWER, ANSWER_AT, ANSWER_ROLE, CONFIRM_ROLE, OFFER, OFFER_AT, OFFER_ROLE, PROOF, Offer,
                           next_sequences, resume_record)
from lib.sdp_peer import (ABORT_CONN, ADVERT, BUSY, CONFIRM, DATA, DISCONN, HELLO_LAYOUT, IWARP_PORT, READY, RECEIVES,
                          REFUSED, SRC_AVAIL, SWITCH, SWITCHED, URGENT_PENDING, WORD, Link, Peer, hello_ack)
from lib.stream import Stream
from lib.stream_traffic import ENDLESS_MS, CounterDelta, await_no_connections, drops, ping_pong

DIALS = {"needs": ["sdp", "siw"]}
# To listen, the peer needs the port that sdp.ko holds.
LISTENS = {"needs": ["sdp", "siw", "two guests"]}
PEERS, MODULES = pattern(1, 9000), pattern(2, 9000)
NONCE = 0xfedcba9876543210
BURST, LOG_BURST = 30, 10


def plain(_host: Host, ipv6: bool = False) -> Stream:
    return Stream(sdp=False, ipv6=ipv6)


def dial(_host: Host, offer: Offer, data: bytes) -> Link:
    return Link(verbs.Endpoint.dial(offer.source[0], offer.destination[0], IWARP_PORT, RECEIVES, data))


def await_frame(link: Link) -> None:
    link.until(lambda: link.frames or link.ended or link.nudge(), "a frame")


def await_end(link: Link) -> list[int]:
    """Returns the types of the frames that nobody has taken."""
    link.until(lambda: link.ended or link.nudge(), "the module to drop the connection")
    link.close()
    return [frame.mid for frame in link.frames]


def is_silent(link: Link) -> bool:
    time.sleep(0.2)
    link.poll()
    return not link.frames and not link.ended


def expect_bytes(sock: Stream, data: bytes, what: str) -> None:
    check_bytes(sock.recv(len(data), socket.MSG_WAITALL), data, what)


class Connection:
    """`sock` is the module's end of it. The peer has `tcp`, which is plain, and `link`."""

    def __init__(self, a: Host, b: Host) -> None:
        self.a, self.b = a, b
        # The peer acknowledges only when a test has it do so.
        a.sdp_tune(return_timeout_ms=ENDLESS_MS)

    def connect(self, listener: Stream) -> "Connection":
        name = listener.getsockname()
        self.tcp = self.b.call(plain, ":" in name[0])
        self.tcp.bind((self.b.address6 if ":" in name[0] else self.b.address, 0))
        self.tcp.connect_to(name)
        self.sock = listener.accept_one()
        self.peers_first, self.modules_first = self.tcp.call(next_sequences)
        self.offer = Offer(self.tcp.getsockname(), name, (self.peers_first, self.modules_first))
        return self

    def make_offer(self) -> "Connection":
        """Leaves the Confirm unsent."""
        self.link = self.b.call(dial, self.offer, self.offer.encode())
        check(self.link.await_reply(), "a good Offer was refused")
        self.nonce, _ = ANSWER.unpack_from(self.link.private_data(), ANSWER_AT)
        check_bytes(self.link.private_data(), self.offer.answer(self.nonce), "the answer")
        return self

    def confirm(self) -> "Connection":
        self.link.send(CONFIRM, PROOF.pack(self.offer.proof(CONFIRM_ROLE, self.nonce)))
        self.link.call(await_frame)
        self.link.expect(READY)
        return self

    def accept(self, listener: Stream, peer: Peer) -> "Connection":
        """Leaves the module's Offer unanswered."""
        self.sock, self.tcp = moving.join(self.a, listener)
        self.peers_first, self.modules_first = self.tcp.call(next_sequences)
        self.link = peer.next_request()
        # The layer's own description of its probe MR follows.
        data = self.link.private_data()[:HELLO_LAYOUT.size]
        self.offer = Offer(self.tcp.getpeername(), self.tcp.getsockname(), (self.modules_first, self.peers_first),
                           nonce=OFFER.unpack_from(data, OFFER_AT)[3])
        check_bytes(data, self.offer.encode(), "the Offer")
        return self

    def switch(self, bytes_on_tcp: int = 0) -> None:
        self.link.send(SWITCH, WORD.pack((self.peers_first + bytes_on_tcp) % 2**32))

    def check_on_tcp(self, why: str, moves: int = 0) -> None:
        ping_pong(self.tcp, self.sock)
        check_equal(tuple(self.sock.status()), (0, 0, moves, moves, False, False, why), "the status")


def move_and_return(connection: Connection) -> None:
    """From the module's Ready on. Each direction has bytes on TCP, then on RDMA, and then on TCP again."""
    sock, tcp, link = connection.sock, connection.tcp, connection.link
    tcp.write_all(100)
    connection.switch(300)
    check(link.call(is_silent), "Switch was answered before the bytes on TCP had arrived")
    tcp.write_all(200)
    link.expect(SWITCHED)
    sock.read_all(300)

    sock.write_all(500)
    check(link.call(is_silent), "the module has switched before Ready")
    link.send(READY)
    wait_for(lambda: sock.write(1) and sock.status().sending, "the module to switch")
    on_tcp = sock.totals()[0] - 1
    check_equal(link.expect(SWITCH).body, WORD.pack((connection.modules_first + on_tcp) % 2**32), "its Switch")
    tcp.read_all(on_tcp)
    sock.send(MODULES[:5000])
    check(link.call(is_silent), "data has come before Switched")
    link.send(SWITCHED)
    first = link.receive_data(5001)
    check_bytes(first[1:], MODULES[:5000], "the module's bytes by RDMA")

    # These acknowledge all that, and nothing acknowledges what follows.
    link.send_data(PEERS[:6000])
    expect_bytes(sock, PEERS[:1000], "the peer's bytes by RDMA")
    wait_for(lambda: sock.unread() == 5000, "the rest of them")
    sock.send(MODULES[5000:7000])
    check_bytes(link.receive_data(2000), MODULES[5000:7000], "more of the module's")
    check_equal(tuple(sock.status()), (7001, 6000, 1, 0, True, True, "none"), "the status")

    link.close()
    expect_bytes(tcp, resume_record(first[0], 5001) + MODULES[5000:7000], "the module's return")
    tcp.send(resume_record(PEERS[0], 4000) + PEERS[4000:])
    expect_bytes(sock, PEERS[1000:], "the peer's bytes, without those that came twice")
    sock.send(MODULES[7000:])
    sock.close()
    expect_bytes(tcp, MODULES[7000:], "the module's last bytes")
    check_equal(tcp.recv(1), b"", "the end")


@test(**DIALS)
def peer_offers(a: Host, b: Host) -> None:
    move_and_return(Connection(a, b).connect(moving.listen(a)).make_offer().confirm())


@test(**LISTENS)
def peer_answers(a: Host, b: Host) -> None:
    """Wrongly, and then rightly. It is on IPv6, so that the proofs of both families are tested."""
    moving.move_at_once(a)
    peer, listener = b.call(Peer, a.address6), b.call(plain, True).listen_on(b.address6)
    peer.listen()
    wrong = {"a plain HelloAck": lambda offer: hello_ack(),
             "a bit of the proof": lambda offer: offer.answer(NONCE, offer.proof(ANSWER_ROLE, NONCE) ^ 1),
             "the Offer's own proof": lambda offer: offer.answer(0, offer.proof(OFFER_ROLE)),
             "the answer to another Offer": lambda offer: offer._replace(nonce=offer.nonce ^ 1).answer(NONCE)}
    nonces = set()
    for name, answer in wrong.items():
        with during(name):
            connection = Connection(a, b).accept(listener, peer)
            nonces.add(connection.offer.nonce)
            connection.link.accept(answer(connection.offer))
            check_equal(connection.link.call(await_end), [], "what the module has sent")
            moving.await_why(connection.sock, "refused")
            connection.check_on_tcp("refused")
    wait_for(lambda: drops(a) == {"bad_reply": len(wrong)}, "the drops")
    check_equal(len(nonces), len(wrong), "different nonces")

    connection = Connection(a, b).accept(listener, peer)
    connection.link.accept(connection.offer.answer(NONCE))
    proof = connection.offer.proof(CONFIRM_ROLE, NONCE)
    check_equal(connection.link.expect(CONFIRM).body, PROOF.pack(proof), "its Confirm")
    connection.link.expect(READY)
    move_and_return(connection)


def check_refused(a: Host, b: Host, reason: str, offer: Offer, **changes: int) -> None:
    """An RDMA connection that had been started would be listed, or be counted as it ended."""
    before, listed = a.sdp_counters(), len(a.sdp_sockets())
    link = b.call(dial, offer, offer.encode(**changes))
    check(not link.await_reply(), "it was accepted")
    # siw can lose what a rejection says.
    check(link.handshake() in (b"", BUSY if reason == "stale_offer" else REFUSED), f"it was told {link.handshake()}")
    check_equal(len(a.sdp_sockets()), listed, "RDMA connections")
    counted = {name: value - before[name] for name, value in a.sdp_counters().items() if value != before[name]}
    check_equal(counted, {f"reject_{reason}": 1}, "the counters")


@test(**DIALS)
def bad_offers(a: Host, b: Host) -> None:
    listener = moving.listen(a)
    connection = Connection(a, b).connect(listener)
    good = connection.offer._replace(number=5)
    proof, (active, passive) = good.proof(OFFER_ROLE), good.key
    without_ulp = Connection(a, b).connect(a.call(plain).listen_on(a.address))
    closed = Connection(a, b).connect(listener)
    closed.sock.close()
    cases: dict[str, tuple[str, Offer, dict[str, int]]] = {
        "a bit of the proof": ("bad_proof", good, {"proof": proof ^ 1 << 63}),
        "the active side's half of the key": ("bad_proof", good._replace(key=(active ^ 1, passive)), {}),
        "the passive side's": ("bad_proof", good._replace(key=(active, passive ^ 1)), {}),
        "an old proof with a new number": ("bad_proof", good._replace(number=2**32 - 1), {"proof": proof}),
        "a later version": ("bad_hello", good, {"version": 2}),
        "a port with no connection": ("no_connection", good._replace(source=(b.address, 9)), {}),
        "a socket without the ULP": ("no_connection", without_ulp.offer, {}),
        "after the close": ("no_connection", closed.offer, {})}
    for name, (reason, offer, changes) in cases.items():
        with during(name):
            check_refused(a, b, reason, offer, **changes)

    logged, delta = len(a.run("dmesg").splitlines()), CounterDelta(a)
    links = [b.call(dial, good, good.encode(proof=guess)) for guess in range(BURST)]
    check(not any(link.await_reply() for link in links), "a guess was accepted")
    check_equal(delta["reject_bad_proof"], BURST, "reject_bad_proof")
    lines = a.run("dmesg").splitlines()[logged:]
    check(len(lines) <= LOG_BURST, f"{BURST} bad offers have logged {len(lines)} lines, such as {lines[-1:]}")
    check_equal(moving.id_of(a, connection.sock), "0", "the id of a connection that has been given nothing")
    connection.check_on_tcp("no_offer")

    connection.offer = good
    connection.make_offer().confirm()
    for number in 5, 4:
        check_refused(a, b, "stale_offer", good._replace(number=number))
    check_equal(connection.sock.status().why, "none", "the reason, after old offers")
    connection.link.send(ABORT_CONN)
    connection.link.call(await_end)
    await_no_connections(a)
    check_refused(a, b, "stale_offer", good)
    connection.check_on_tcp("peer", moves=1)


@test(**DIALS)
def out_of_place(a: Host, b: Host) -> None:
    listener, nonces = moving.listen(a), []

    def offered() -> Connection:
        connection = Connection(a, b).connect(listener).make_offer()
        nonces.append(connection.nonce)
        return connection

    def check_dropped(connection: Connection, reason: str, moves: int, *frames: dict[str, Any]) -> None:
        with during(f"{reason}: {frames}"):
            delta = CounterDelta(a)
            connection.link.send_all(frames)
            sent = connection.link.call(await_end)
            check(not {READY, SWITCH, SWITCHED, DATA} & set(sent), f"the module has sent {sent}")
            wait_for(lambda: delta[f"drop_{reason}"] == 1, "the drop")
            connection.check_on_tcp("peer" if reason == "returned" else "failed", moves)

    def confirm(proof: int) -> dict[str, Any]:
        return {"mid": CONFIRM, "body": PROOF.pack(proof)}
    data, ready = {"body": b"evil"}, {"mid": READY}
    for role, change in (CONFIRM_ROLE, 1), (ANSWER_ROLE, 0):
        connection = offered()
        check_dropped(connection, "bad_proof", 0, confirm(connection.offer.proof(role, connection.nonce ^ change)))
    for frame in data, ready:
        check_dropped(offered(), "bad_proof", 0, frame)
    advert = {"mid": SRC_AVAIL, "body": ADVERT.pack(100, 1, 4096) + b"evil"}
    urgent = {"flags": URGENT_PENDING}
    for frames in [data], [ready, ready], [{"mid": SWITCHED}], [{"mid": DISCONN}], [advert], [urgent]:
        check_dropped(offered().confirm(), "bad_switch", 1, *frames)
    connection = offered().confirm()
    check_dropped(connection, "returned", 1, {"mid": SWITCH, "body": WORD.pack((connection.peers_first - 1) % 2**32)})
    check_equal(len(set(nonces)), len(nonces), "different nonces")


@test(**DIALS)
def resume_records(a: Host, b: Host) -> None:
    """A stream that has lost bytes must not seem whole."""
    listener, first = moving.listen(a), PEERS[0]

    def come_back(data: bytes, has_fin: bool, is_half_closed: bool = False) -> Stream:
        connection = Connection(a, b).connect(listener).make_offer().confirm()
        connection.switch()
        connection.link.expect(SWITCHED)
        connection.link.send_data(PEERS[:1000])
        wait_for(lambda: connection.sock.unread() == 1000, "the bytes by RDMA")
        if is_half_closed:
            connection.sock.shutdown(socket.SHUT_WR)
            check_equal(connection.tcp.recv(1), b"", "the end")
        connection.link.close()
        connection.tcp.send(data)
        if has_fin:
            connection.tcp.shutdown(socket.SHUT_WR)
        return connection.sock
    for name, data in {"no record": PEERS, "the last offset": resume_record(first, 1000) + PEERS[1000:]}.items():
        with during(name):
            check_bytes(come_back(data, True).recv(len(PEERS) + 1, socket.MSG_WAITALL), PEERS, "the stream")
    wrong = {"an offset beyond what was sent": (resume_record(first, 1001) + PEERS[1001:], False),
             "neither a record nor the first byte": (bytes([first ^ 1]) + PEERS[1:], False),
             "FIN in place of the record": (b"", True),
             "the same, when that ends the connection": (b"", True, True),
             "FIN inside the record": (resume_record(first, 1000)[:5], True),
             "FIN among the bytes that come twice": (resume_record(first, 500) + PEERS[500:999], True)}
    for name, case in wrong.items():
        with during(name):
            sock = come_back(*case)
            sock.await_event("ERR")
            expect_bytes(sock, PEERS[:1000], "what had arrived")
            with fails_with(errno.ECONNRESET):
                sock.recv(1)

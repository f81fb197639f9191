# SPDX-License-Identifier: GPL-2.0
"""Host a against the test peer, which speaks SDP rightly and then wrongly."""
import errno
import random
import socket
from typing import Any

from lib.checks import PATIENCE, check, check_equal, during, fails_with, figures, rounds, wait_for
from lib.children import hand_over, kill_on
from lib.host import Host
from lib.pattern import check_bytes, pattern
from lib.registry import test
from lib.sdp_peer import (ABORT_CONN, ADVERT, BSDH, BUFFERS, BUSY, CH_RCV_BUF, CH_RCV_BUF_ACK, DATA, DISCONN, HELLO,
                          HELLO_ACK, RDMA_RD_COMPL, REFUSED, SEND_SM, SIZE, SRC_AVAIL, SRC_AVAIL_CANCEL, URGENT_PRESENT,
                          WORD, Link, Peer, hello_ack, packed)
from lib.stream import Blocked, Stream
from lib.stream_traffic import ENDLESS_MS, ZERO_COPY, CounterDelta, connect, drops, line_of, listen, ping_pong
from lib.uapi import KIB, MIB

PEER = {"needs": ["sdp", "two guests", "siw"], "seconds": 240}
LARGE = 256 * KIB
# How long the module waits for the answer to a cancelled advert.
ADVERT_SECONDS = 30


class Dut:
    """Host a, with a listener for the peer and a connection of its own that must go on meanwhile."""

    def __init__(self, a: Host, b: Host, address: str = "address", **options: int) -> None:
        self.host, self.peer = a, b.call(Peer, getattr(a, address))
        self.listener, self.bystanders = listen(a, address, **options), connect(a, a)
        self.port = self.listener.port()
        a.sdp_tune(shrink_after_ms=ENDLESS_MS, **ZERO_COPY)

    def join(self, **fields: Any) -> tuple[Link, Stream]:
        """A connection that has carried data."""
        link = self.peer.connect(self.port, **fields)
        link.send(DATA, b"good")
        sock = self.listener.accept_one()
        wait_for(lambda: sock.unread() or link.nudge(), "the first data")
        check_equal(sock.recv(100), b"good", "the first data")
        return link, sock

    def check_dropped(self, link: Link, delta: CounterDelta, *reasons: str) -> None:
        link.wait_for_end()
        wait_for(lambda: sum(delta[f"drop_{reason}"] for reason in reasons) == 1, f"a drop for {reasons}")

    def check_still_serves(self) -> None:
        self.join()
        ping_pong(*self.bystanders)


def advert(link: Link, data: bytes, inline: int = 100) -> None:
    link.send(SRC_AVAIL, ADVERT.pack(len(data), *link.share(len(data), data)) + data[:inline])


@test(**PEER)
def well_behaved(a: Host, b: Host) -> None:
    dut, data = Dut(a, b, "address6"), pattern(1, LARGE)
    link, sock = dut.join()
    ack = link.handshake()
    check_equal((ack.mid, ack.version, ack.bufs, ack.size, ack.adverts > 0), (HELLO_ACK, 0x22, BUFFERS, SIZE, True),
                "the HelloAck")
    check_equal(sock.getpeername()[:2], (b.address6, 5000), "the peer's name")
    link.send(CH_RCV_BUF, WORD.pack(16 * KIB))
    link.send_data(data[:100000])
    check_equal(link.expect(CH_RCV_BUF_ACK).body, WORD.pack(16 * KIB), "the new size")
    link.send(DATA, data[100000:100000 + 16 * KIB - BSDH.size])
    length = 100000 + 16 * KIB - BSDH.size
    check_bytes(sock.recv(length, socket.MSG_WAITALL), data[:length], "data from the peer")
    sock.send(data[:200000])
    check_bytes(link.receive_data(200000), data[:200000], "data to the peer")

    link.send(DATA, b"ab!", flags=URGENT_PRESENT)
    sock.await_event("PRI")
    check_equal((sock.recv(1, socket.MSG_OOB), sock.recv(9)), (b"!", b"ab"), "urgent data from the peer")
    sock.send(b"cd?", socket.MSG_OOB)
    frame = link.expect(DATA)
    check_equal((frame.flags & URGENT_PRESENT, frame.body), (URGENT_PRESENT, b"cd?"), "urgent data to the peer")

    reader = sock.call(Blocked, "recv", LARGE, socket.MSG_WAITALL)
    advert(link, data)
    done = 100
    while done < LARGE:
        done += WORD.unpack(link.expect(RDMA_RD_COMPL).body)[0]
    check_equal(done, LARGE, "bytes reported read")
    check_bytes(reader.result(), data, "what the module read")
    writer = sock.call(Blocked, "send", data)
    body = link.expect(SRC_AVAIL).body
    (length, key, address), inline = ADVERT.unpack_from(body), body[ADVERT.size:]
    check_bytes(inline + link.read(key, address + len(inline), length - len(inline)), data, "what the peer read")
    link.send(RDMA_RD_COMPL, WORD.pack(length - len(inline)))
    check_equal(writer.result(), LARGE, "bytes written")
    a.sdp_tune(zero_copy_wait_ms=20)
    writer = sock.start(Stream.send, data)
    inline = link.expect(SRC_AVAIL).body[ADVERT.size:]
    link.expect(SRC_AVAIL_CANCEL)
    link.send(SEND_SM)
    check_bytes(inline + link.receive_data(LARGE - len(inline)), data, "a write that was cancelled")
    check_equal(writer.result(PATIENCE), LARGE, "bytes written")

    sock.close()
    link.expect(DISCONN)
    link.send(DISCONN)
    link.wait_for_end()
    wait_for(lambda: a.sdp_count("closes") == 1, "an orderly close")
    check_equal(drops(a), {}, "drops")


@test(**PEER)
def bad_hellos(a: Host, b: Host) -> None:
    dut = Dut(a, b)
    peer, port, rng = dut.peer, dut.port, random.Random(1)
    fields = {"bad_hello": [{"mid": HELLO_ACK}, {"len": 91}, {"version": 0x11}, {"version": 0x32}, {"adverts": 0},
                            {"ip_version": 0x50}, {"bufs": 0}, {"bufs": 2}, {"size": 0}, {"size": BSDH.size},
                            {"source_port": 0}, {"port": 0}, {"source": packed("127.0.0.1")},
                            {"destination": packed("224.0.0.1")}],
              "wrong_address": [{"source": packed(a.absent_neighbour())}, {"source": packed(a.address)},
                                {"destination": packed(a.absent_neighbour())}],
              "no_listener": [{"port": 9}]}
    cases = [(change, reason, peer.hello(port, **change)) for reason in fields for change in fields[reason]]
    cases += [(f"{length} bytes", "bad_hello", peer.hello(port)[:length]) for length in (0, 1, 16, 91, 92, 93)]
    cases += [("noise", "bad_hello", rng.randbytes(length)) for length in (94, 239)]
    said = set()
    for name, reason, data in cases:
        with during(name):
            delta = CounterDelta(a)
            said.add(peer.rejection_of(data))
            check_equal(delta[f"reject_{reason}"], 1, f"reject_{reason}")
    check_equal(said - {b""}, {REFUSED}, "what the rejections say")
    check_equal(dut.listener.events(), "", "the listener's events")
    # No number that a peer names may become an allocation.
    link, sock = dut.join(size=2**32 - 1, wanted_size=2**32 - 1, bufs=65535, adverts=255, version=0x2f)
    check(link.handshake().size <= 128 * KIB, f"the answer to huge sizes: {link.handshake()}")
    sock.send(b"fine")
    check_equal(link.receive_data(4), b"fine", "data")
    dut.check_still_serves()
    figures(requests_refused=len(cases))


@test(**PEER)
def bad_replies(a: Host, b: Host) -> None:
    peer, name = b.call(Peer, a.address), (b.address, 7000)
    peer.listen()

    def request() -> tuple[Stream, Link]:
        sock = a.stream().blocking(False)
        check_equal(sock.connect_ex(name), errno.EINPROGRESS, "a connect that does not block")
        return sock, peer.next_request()

    def check_fails(sock: Stream, error: str) -> None:
        sock.await_event("OUT")
        check_equal(sock.error(), error, "SO_ERROR")
        sock.close()
    changes = [{"mid": HELLO}, {"version": 0x11}, {"adverts": 0}, {"bufs": 0}, {"size": 0}, {"size": BSDH.size}]
    replies = [*(hello_ack(**change) for change in changes), b"", hello_ack()[:20], random.Random(1).randbytes(196)]
    for reply in replies:
        with during(reply[:24].hex()):
            sock, link = request()
            link.accept(reply)
            check_fails(sock, "ECONNREFUSED")
            link.wait_for_end()

    sock, link = request()
    hello = link.handshake()
    check_equal(hello[:8], (HELLO, 0, BUFFERS, 92, 0, 0, 0x22, 0x40), "the start of a Hello")
    check_equal(hello[10:], (SIZE, sock.port(), packed(a.address), packed(b.address), 7000), "the rest of it")
    link.accept(hello_ack())
    sock.await_event("OUT")
    sock.send(b"first")
    check_equal(link.receive_data(5), b"first", "data")

    a.sdp_tune(connect_timeout_ms=1000)
    with during("no answer"), fails_with(errno.ETIMEDOUT):
        a.stream().connect(name)
    wait_for(lambda: drops(a) == {"bad_reply": len(replies), "connect_timeout": 1}, "the drops")


@test(**PEER)
def rejections(a: Host, b: Host) -> None:
    """siw can lose what a rejection says, so one that says nothing may have been a `busy`."""
    peer = b.call(Peer, a.address)
    peer.listen()
    a.sdp_tune(connect_timeout_ms=ENDLESS_MS)

    def connect_through(*answers: bytes) -> tuple[str | None, int]:
        """Accepts once they are used up. Returns the socket's error, and how many requests it has made."""
        sock, requests = a.stream().blocking(False), 0
        sock.connect_ex((b.address, 7000))
        while (link := wait_for(lambda: peer.take_request() or "OUT" in sock.events(), "a request")) is not True:
            link.reject(answers[requests]) if requests < len(answers) else link.accept(hello_ack())
            requests += 1
        return sock.error(), requests
    check_equal(connect_through(*[b""] * 4), (None, 5), "after four without data")
    check_equal(connect_through(*[b"", BUSY] * 5), (None, 11), "after five that were not in a row")
    check_equal(connect_through(*[b""] * 9), ("ECONNREFUSED", 5), "after five in a row")
    for data in REFUSED, b"\xff" * 148:
        error, requests = connect_through(*[data] * 9)
        check(error == "ECONNREFUSED" and requests < 5, f"{error} after {requests} rejections that say {data[:12]!r}")
    check_equal(drops(a), {"rejected": 3}, "drops")


def control(mid: int, *words: int) -> dict[str, Any]:
    return {"mid": mid, "body": b"".join(map(WORD.pack, words))}


def bad_advert(length: int, inline: bytes) -> dict[str, Any]:
    return {"mid": SRC_AVAIL, "body": ADVERT.pack(length, 1, 4096) + inline}


EVIL = {"body": b"evil"}
# By the reason for the drop. The module has received two frames.
FATAL = {
    "bad_length": [[b""], [b"\xff"], [bytes(15)], [EVIL | {"len": 19}], [EVIL | {"len": 21}], [EVIL | {"len": 0}],
                   [EVIL | {"len": 2**32 - 1}], [EVIL | {"mid": DISCONN}], [control(RDMA_RD_COMPL)],
                   [control(CH_RCV_BUF, 1, 2)], [control(SRC_AVAIL, 1, 2, 3)]],
    "bad_message": [*([EVIL | {"mid": mid}] for mid in (HELLO, HELLO_ACK, 0x05, 0x0e, 0x80, 0xfd)),
                    [control(DISCONN)] * 2],
    "bad_sequence": [[EVIL | {"mseq": mseq}] for mseq in (0, 2, 4, 2**31 + 3)],
    "bad_ack": [[EVIL | {"mseq_ack": ack}] for ack in (100, 2**32 - 1)],
    "data_after_close": [[control(DISCONN), EVIL], [control(DISCONN), bad_advert(LARGE, b"evil")]],
    "bad_advert": [[bad_advert(0, b"evil")], [bad_advert(3, b"evil")], [control(RDMA_RD_COMPL, 1)],
                   [control(SEND_SM)]],
    "bad_resize": [[control(CH_RCV_BUF_ACK, 8192)], [control(CH_RCV_BUF, 8192)] * 2],
    "peer_aborted": [[control(ABORT_CONN), EVIL]],
}


def rest_of(sock: Stream) -> tuple[bytes, int | None]:
    """What can still be read, and the errno that ends it."""
    data = b""
    try:
        while piece := sock.recv(MIB):
            data += piece
    except OSError as error:
        return data, error.errno
    return data, None


@test(**PEER)
def bad_frames(a: Host, b: Host) -> None:
    dut = Dut(a, b)
    cases = [(reason, frames) for reason in FATAL for frames in FATAL[reason]]
    for reason, frames in cases:
        with during(f"{reason}: {frames}"):
            (link, sock), delta = dut.join(), CounterDelta(a)
            link.send_all(frames)
            dut.check_dropped(link, delta, reason)
            closed = frames[0] == control(DISCONN)
            check_equal(rest_of(sock), (b"", None if closed else errno.ECONNRESET), "what the program saw")
            sock.close()
    with during("a frame longer than the buffer"):
        link, sock = dut.join()
        link.send(DATA, bytes(100 * KIB))
        link.wait_for_end()
        check_equal(rest_of(sock), (b"", errno.ECONNRESET), "what the program saw")
    with during("a disconnect without DisConn"):
        link, sock = dut.join()
        link.close()
        check_equal(rest_of(sock), (b"", errno.ECONNRESET), "what the program saw")
    dut.check_still_serves()
    figures(bad_frames=len(cases) + 1)


@test(**PEER)
def bad_zero_copy(a: Host, b: Host) -> None:
    dut, data, pinned = Dut(a, b), pattern(2, LARGE), a.pinned_pages()
    for name, frames in {"data": [EVIL], "advert": [bad_advert(LARGE, b"evil")], "DisConn": [control(DISCONN)]}.items():
        with during(f"{name} behind an open advert"):
            (link, sock), delta = dut.join(), CounterDelta(a)
            advert(link, data)
            link.send_all(frames)
            dut.check_dropped(link, delta, "bad_advert")
            check_equal(rest_of(sock), (data[:100], errno.ECONNRESET), "what the program saw")
    for name, length, wrong_key, shift in [("key", LARGE, 0x5500, 0), ("address", LARGE, 0, 2**63),
                                           ("length", 2**32 - 1, 0, 0)]:
        with during(f"an advert with a bad {name}"):
            link, sock = dut.join()
            key, address = link.share(LARGE, data)
            reader = sock.start(rest_of)
            link.send(SRC_AVAIL, ADVERT.pack(length, key ^ wrong_key, address + shift) + data[:100])
            found, error = reader.result(PATIENCE)
            check(error == errno.ECONNRESET and data.startswith(found), f"{len(found)} bytes and errno {error}")
            link.wait_for_end()
    for frame in control(RDMA_RD_COMPL, 0), control(RDMA_RD_COMPL, LARGE), control(RDMA_RD_COMPL, 2**32 - 1), None:
        with during(f"the answer {frame}"):
            (link, sock), delta = dut.join(), CounterDelta(a)
            writer = sock.call(Blocked, "write_once", LARGE)
            link.expect(SRC_AVAIL)
            link.send_all([frame]) if frame else link.close()
            dut.check_dropped(link, delta, *["bad_advert"] if frame else ["peer_closed", "queue_error"])
            try:
                check(writer.result() < LARGE, "a write that nobody read succeeded")
            except ConnectionResetError:
                pass
    for name, offset in ("beyond the advert", LARGE), ("after its end", 0):
        with during(f"a read {name}"):
            link, sock = dut.join()
            link.share(LARGE)
            writer = sock.call(Blocked, "write_once", LARGE)
            body = link.expect(SRC_AVAIL).body
            length, key, address = ADVERT.unpack_from(body)
            if not offset:
                link.send(RDMA_RD_COMPL, WORD.pack(length - len(body) + ADVERT.size))
                check_equal(writer.result(), LARGE, "bytes written")
            try:
                link.read(key, address + offset, 1)
            except ConnectionResetError:
                link.close()
            else:
                check(False, "the peer read memory that is not lent to it")
    wait_for(lambda: a.pinned_pages() == pinned, "the pages to be unpinned")
    dut.check_still_serves()


@test(**PEER)
def advert_never_answered(a: Host, b: Host) -> None:
    """The peer may still read the writer's memory, so only the end of the connection lets the call return."""
    dut, pinned = Dut(a, b), a.pinned_pages()
    (link, sock), (killed_link, killed_sock) = dut.join(), dut.join()
    a.sdp_tune(zero_copy_wait_ms=200)
    sock.limit_waits(0)
    writer = sock.call(Blocked, "write_once", LARGE)
    link.expect(SRC_AVAIL)
    link.expect(SRC_AVAIL_CANCEL)
    child = killed_sock.call(hand_over, Stream.write, LARGE)
    killed_link.expect(SRC_AVAIL)
    check(a.call(kill_on, child), "a write that nobody read returned")
    check(not writer.has_returned(), "a killed writer waited as long as a live one")
    with fails_with(errno.ETIMEDOUT):
        check(writer.result(ADVERT_SECONDS + PATIENCE) < LARGE, "a write that nobody read succeeded")
        sock.write(1)
    for each in link, killed_link:
        each.wait_for_end()
    wait_for(lambda: drops(a) == {"stalled": 2}, "the drops")
    wait_for(lambda: a.pinned_pages() == pinned, "the pages to be unpinned")
    dut.check_still_serves()


@test(**PEER)
def greedy_or_silent(a: Host, b: Host) -> None:
    dut = Dut(a, b, SO_RCVBUF=16 * KIB)
    with during("data on the last credits, which nobody reads"):
        (link, sock), delta, piece = dut.join(), CounterDelta(a), pattern(3, SIZE - BSDH.size)
        for _ in range(200):
            link.send(DATA, piece, patient=False)
        link.wait_for_end()
        dut.check_dropped(link, delta, "credit_overrun", "queue_error", "peer_closed")
        data, error = rest_of(sock)
        check(data == piece * (len(data) // len(piece)) and len(data) < 32 * KIB + 16 * SIZE, f"{len(data)} bytes")
        check_equal(error, errno.ECONNRESET, "errno")
    with during("data on the last credits, one frame at a time"):
        (link, sock), delta = dut.join(), CounterDelta(a)
        link.call(send_on_any_credit, piece)
        dut.check_dropped(link, delta, "credit_overrun")
        check(sock.unread() < 32 * KIB + 16 * SIZE, f"{sock.unread()} bytes are held")
    with during("a peer that grants nothing"):
        link, sock = dut.join()
        sock.set(SO_SNDBUF=32 * KIB).limit_waits(0.5)
        check(sock.write(200 * KIB) <= 64 * KIB + 17 * SIZE, "a write went beyond its buffer")
        link.poll()
        check(int(line_of(a, sock)["credits"]) <= 2, "credits were left unused")
        sock.abort()
        link.wait_for_end()
    with during("a flood of connects that go silent"):
        listener, delta, count = listen(a, backlog=4), CounterDelta(a), rounds(12) + 6
        links = [dut.peer.request(dut.peer.hello(listener.port())) for _ in range(count)]
        accepted = [link for link in links if link.await_reply()]
        check_equal((len(accepted), delta["reject_busy"]), (5, count - 5), "requests accepted and turned away")
        listener.close()
        for link in accepted:
            link.wait_for_end()
    dut.check_still_serves()


def send_on_any_credit(link: Link, piece: bytes) -> None:
    for _ in range(200):
        link.until(lambda: link.credits() or link.ended, "a credit")
        link.send(DATA, piece, patient=False)


@test(**PEER)
def noise(a: Host, b: Host) -> None:
    """Frames that are well numbered, so that they get past the first checks, and otherwise random."""
    dut, rng = Dut(a, b), random.Random(1)
    mids = [DATA] * 6 + [DISCONN, SEND_SM, RDMA_RD_COMPL, SRC_AVAIL_CANCEL, CH_RCV_BUF, CH_RCV_BUF_ACK, SRC_AVAIL]
    lengths = {DATA: (0, 1, 4096), SRC_AVAIL: (17, 100), RDMA_RD_COMPL: (4,), CH_RCV_BUF: (4,), CH_RCV_BUF_ACK: (4,)}
    for number in range(rounds(16)):
        with during(f"round {number}"):
            link, sock = dut.join()
            reader = sock.start(rest_of)
            link.send_all([{"mid": mid, "body": rng.randbytes(rng.choice(lengths.get(mid, (0,)))), "patient": False,
                            "flags": rng.randrange(256), "bufs": rng.choice((0, 1, 16, 65535))}
                           for mid in rng.choices(mids, k=8)])
            link.close()
            check(reader.result(PATIENCE)[1] in (None, errno.ECONNRESET), "the read ended oddly")
            sock.close()
    check(len(drops(a)) > 1, f"the noise caused only {drops(a)}")
    dut.check_still_serves()
    figures(**drops(a))

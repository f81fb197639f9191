# SPDX-License-Identifier: GPL-2.0
"""SDP spoken from user space, rightly or wrongly. It needs iWARP: on RoCE, rdma_cm cannot carry a Hello."""
import collections
import itertools
import socket
import struct
from collections.abc import Callable, Iterable
from typing import Any

from . import verbs
from .checks import PATIENCE, check, check_equal, wait_for
from .host import Host
from .remote import Remote

IWARP_PORT = 18635
HELLO, HELLO_ACK, DISCONN, ABORT_CONN, SEND_SM, RDMA_RD_COMPL = 0x00, 0x01, 0x02, 0x03, 0x04, 0x06
SRC_AVAIL_CANCEL, CH_RCV_BUF, CH_RCV_BUF_ACK, SRC_AVAIL, DATA = 0x08, 0x0b, 0x0c, 0xfe, 0xff
CONFIRM, READY, SWITCH, SWITCHED = 0x40, 0x41, 0x42, 0x43
BUSY, REFUSED = b"sdp:busy", b"sdp:refused"
URGENT_PRESENT, URGENT_PENDING = 0x01, 0x02
BSDH, WORD, ADVERT = struct.Struct("!BBHIII"), struct.Struct("!I"), struct.Struct("!IIQ")
# Followed by the destination's port, as on iWARP.
HELLO_LAYOUT = struct.Struct("!BBHIIIBBxBIIH2x16s16s28xH")
ACK_LAYOUT = struct.Struct("!BBHIIIBBxBI172x")
BUFFERS, SIZE = 16, 4112
# More are posted than are announced, so that a module which overruns its credits is caught and not just cut off.
RECEIVES = 24

Hello = collections.namedtuple("Hello", "mid flags bufs len mseq mseq_ack version ip_version adverts wanted_size size "
                               "source_port source destination port")
HelloAck = collections.namedtuple("HelloAck", "mid flags bufs len mseq mseq_ack version capabilities adverts size")
Frame = collections.namedtuple("Frame", "mid flags bufs len mseq mseq_ack body")


def packed(address: str) -> bytes:
    return socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address).rjust(16, b"\0")


def hello_ack(**fields: int) -> bytes:
    return ACK_LAYOUT.pack(*HelloAck(HELLO_ACK, 0, BUFFERS, ACK_LAYOUT.size, 0, 0, 0x22, 0, 1, SIZE)._replace(**fields))


def credits_needed(mid: int, body: bytes) -> int:
    return (3 if body else 1) if mid in (DATA, SRC_AVAIL) else 2


class Link(Remote):
    """One connection. It checks the numbering, size and credits of every frame that the module sends."""

    def __init__(self, endpoint: verbs.Endpoint) -> None:
        self.endpoint = endpoint
        self.theirs: Any = None
        self.their_data = b""
        self.ended = False
        self.sent = self.received = self.their_ack = self.their_bufs = 0
        self.bufs, self.size, self.granted_up_to = BUFFERS, SIZE, BUFFERS
        self.frames: collections.deque[Frame] = collections.deque()

    def handshake(self) -> Any:
        return self.theirs

    def private_data(self) -> bytes:
        return self.their_data

    def await_reply(self) -> bool:
        event = self.endpoint.event()
        check(event, "a connect request got no answer")
        self.their_data = event.data
        if event.type != verbs.ESTABLISHED:
            self.theirs = event.data
            self.close()
            return False
        self.theirs = HelloAck(*ACK_LAYOUT.unpack(event.data))
        self.their_bufs = self.theirs.bufs
        return True

    def accept(self, data: bytes) -> None:
        self.endpoint.prepare(RECEIVES)
        self.endpoint.accept(data)
        event = self.endpoint.event()
        self.ended = not event or event.type != verbs.ESTABLISHED

    def reject(self, data: bytes) -> None:
        self.endpoint.reject(data)
        self.close()

    def close(self) -> None:
        self.ended = True
        self.endpoint.close()

    def credits(self) -> int:
        return self.their_bufs - (self.sent - self.their_ack)

    def poll(self) -> None:
        # What came before a disconnect must be read first, so the event is taken before the frames.
        event = None if self.ended else self.endpoint.event(0)
        try:
            while not self.ended and (data := self.endpoint.receive()) is not None:
                self.take(Frame(*BSDH.unpack_from(data), data[BSDH.size:]))
        except ConnectionResetError:
            self.ended = True
        if event:
            check_equal(event.type, verbs.DISCONNECTED, "CM event")
            self.ended = True

    def take(self, frame: Frame) -> None:
        check_equal((frame.mseq, frame.len), (self.received + 1, BSDH.size + len(frame.body)), "mseq and len")
        check(self.their_ack <= frame.mseq_ack <= self.sent and frame.len <= self.size, f"a frame {frame[:6]}")
        needed = 3 if frame.mid in (DATA, SRC_AVAIL) and frame.body else 2 if frame.mid == DISCONN else 1
        check(self.granted_up_to - self.received >= needed, f"{frame[:6]} with credit up to {self.granted_up_to}")
        self.received, self.their_ack, self.their_bufs = frame.mseq, frame.mseq_ack, frame.bufs
        if frame.mid != DATA or frame.body:
            self.frames.append(frame)

    def until(self, condition: Callable[[], Any], what: str, seconds: float = PATIENCE) -> Any:
        return wait_for(lambda: self.poll() or condition(), what, seconds)

    def send_bytes(self, data: bytes) -> None:
        try:
            if not self.ended:
                self.endpoint.send(data)
        except OSError:
            self.ended = True

    def nudge(self) -> None:
        """What reaches siw while it is still accepting is not read until more arrives."""
        try:
            if not self.ended:
                self.endpoint.nudge()
        except OSError:
            self.ended = True

    def send(self, mid: int = DATA, body: bytes = b"", patient: bool = True, **fields: int) -> None:
        """The fields replace the right ones."""
        if patient:
            self.until(lambda: self.credits() >= credits_needed(mid, body) or self.ended, "credits")
        self.sent += 1
        frame = Frame(mid, 0, self.bufs, BSDH.size + len(body), self.sent, self.received, body)._replace(**fields)
        self.granted_up_to = max(self.granted_up_to, self.received + self.bufs)
        self.send_bytes(BSDH.pack(*frame[:6]) + body)

    def send_all(self, frames: Iterable[bytes | dict[str, Any]]) -> None:
        for frame in frames:
            self.send_bytes(frame) if isinstance(frame, bytes) else self.send(**frame)

    def send_data(self, data: bytes) -> None:
        room = self.theirs.size - BSDH.size
        for at in range(0, len(data), room):
            self.send(DATA, data[at:at + room])

    def next_frame(self) -> Frame:
        """The next that is not a credit update. It grants credits as a receiver should."""
        def arrived() -> bool:
            if self.granted_up_to - self.received <= 2 < self.bufs and self.credits():
                self.send()
            return bool(self.frames or self.ended)
        self.until(arrived, "a frame")
        check(self.frames, "the connection ended before a frame came")
        return self.frames.popleft()

    def expect(self, mid: int) -> Frame:
        """A request for larger buffers may come at any time, and is granted."""
        while (frame := self.next_frame()).mid == CH_RCV_BUF != mid:
            self.size = max(self.size, min(*WORD.unpack(frame.body), verbs.RECEIVE_BYTES))
            self.send(CH_RCV_BUF_ACK, WORD.pack(self.size))
        check_equal(frame.mid, mid, "mid")
        return frame

    def receive_data(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            data += self.expect(DATA).body
        return data

    def share(self, length: int, data: bytes = b"") -> tuple[int, int]:
        key, address = self.endpoint.share(length)
        self.endpoint.shared[:len(data)] = data
        return key, address

    def read(self, key: int, address: int, length: int) -> bytes:
        return self.endpoint.read(key, address, length)

    def wait_for_end(self, seconds: float = PATIENCE) -> None:
        self.until(lambda: self.ended, "the module to drop the connection", seconds)
        self.close()


class Peer(Remote):
    """On a host whose own sdp.ko is unloaded, since that would hold the port."""

    def __init__(self, host: Host, remote: str) -> None:
        host.sdp_unload()
        self.local, self.remote = host.address6 if ":" in remote else host.address, remote
        self.ports = itertools.count(5000)

    def hello(self, port: int, /, **fields: Any) -> bytes:
        right = Hello(HELLO, 0, BUFFERS, 92, 0, 0, 0x22, 0x60 if ":" in self.remote else 0x40, 1, SIZE, SIZE,
                      next(self.ports), packed(self.local), packed(self.remote), port)
        return HELLO_LAYOUT.pack(*right._replace(**fields))

    def request(self, data: bytes) -> Link:
        """Leaves the answer unread."""
        return Link(verbs.Endpoint.dial(self.local, self.remote, IWARP_PORT, RECEIVES, data))

    def rejection_of(self, data: bytes) -> bytes:
        """What it says, which siw may have lost."""
        link = self.request(data)
        check(not link.await_reply(), "the request was accepted")
        return link.handshake()

    def connect(self, port: int, speak_first: bool = True, **fields: Any) -> Link:
        link = self.request(self.hello(port, **fields))
        check(link.await_reply(), "a good Hello was refused")
        if speak_first:
            link.send()
        return link

    def listen(self) -> None:
        self.listener = verbs.Endpoint.listen(self.local, IWARP_PORT)

    def next_request(self) -> Link:
        return wait_for(self.take_request, "a connect request")

    def take_request(self) -> Link | None:
        if not (event := self.listener.event(0)):
            return None
        check_equal(event.type, verbs.CONNECT_REQUEST, "CM event")
        link = Link(event.request)
        link.their_data = event.data
        link.theirs = Hello(*HELLO_LAYOUT.unpack_from(event.data))
        link.their_bufs = link.theirs.bufs
        return link

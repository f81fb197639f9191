# SPDX-License-Identifier: GPL-2.0
"""The test peer: RDS spoken from user space, rightly or wrongly, on a host whose own module is unloaded."""
import collections
import time

from . import module, system, verbs, wire
from .checks import PATIENCE, check, check_equal, wait_for
from .remote import Remote

RECEIVES = 24
IPV6_PORTS = {"rxe": 16385, "siw": 18634}


class Link(Remote):
    """One attempt at a connection. `theirs` is the module's private data, once it has come."""

    def __init__(self, peer, endpoint, theirs=None):
        self.peer, self.endpoint, self.theirs = peer, endpoint, theirs
        self.credits = None
        self.to_grant = 0
        self.ended = False
        # What reaches siw while it is still accepting is not read until more arrives.
        self.may_be_unread = peer.link == "siw" and theirs is None
        self.rejection = None
        self.frames = []
        self.messages = collections.deque()
        self.partial = b""

    def their_offer(self):
        return self.theirs

    def reject_data(self):
        return self.rejection

    def count_credits(self, ours):
        marker, extensions, _, window = self.theirs.marker
        if marker == wire.MARKER and extensions & ours.marker[1] & wire.WINDOW:
            self.credits = window
        elif self.theirs.credits and ours.credits:
            self.credits = self.theirs.credits

    def accept(self, data=None, **fields):
        """Returns whether the connection came up."""
        ours = self.peer.offer(**{"tos": self.theirs.tos} | fields)
        self.count_credits(ours)
        self.endpoint.prepare(RECEIVES)
        self.endpoint.accept(wire.pack_offer(ours) if data is None else data)
        event = self.endpoint.event()
        self.ended = not event or event.type != verbs.ESTABLISHED
        return not self.ended

    def reject(self, data):
        self.endpoint.reject(data)
        self.close()

    def close(self):
        self.ended = True
        self.endpoint.close()

    def poll(self):
        try:
            while not self.ended and (data := self.endpoint.receive()) is not None:
                self.take(*wire.parse_frame(data))
        except ConnectionResetError:
            self.ended = True
        if not self.ended and (event := self.endpoint.event(0)):
            check_equal(event.type, verbs.DISCONNECTED, "CM event")
            self.ended = True

    def take(self, header, payload):
        self.frames.append((header, payload))
        if self.credits is not None:
            self.credits += header.credit
            self.to_grant += 1
        if header.flags & wire.PACKED:
            self.messages.extend(wire.unpack(payload))
        elif header.sport or header.dport:
            self.partial += payload
            if len(self.partial) >= header.length:
                self.messages.append((header, self.partial))
                self.partial = b""

    def until(self, condition, what, seconds=PATIENCE):
        return wait_for(lambda: self.poll() or condition(), what, seconds)

    def received_frames(self):
        self.poll()
        return self.frames

    def wait_for_credits(self, count):
        self.until(lambda: self.credits >= count or self.ended, "a credit")

    def send_bytes(self, data, within_credits=True):
        """Returns False if the connection has ended."""
        if self.credits is not None and within_credits:
            self.wait_for_credits(1)
            self.credits -= 1
        try:
            if not self.ended:
                self.endpoint.send(data)
        except OSError:
            self.ended = True
        if self.may_be_unread:
            self.may_be_unread = False
            self.until(self.nudge_unless_answered, "the module's first frame")
        return not self.ended

    def nudge_unless_answered(self):
        """The module answers the first frame with its congestion map, or by ending the connection."""
        try:
            if not (self.frames or self.ended):
                self.endpoint.nudge()
        except OSError:
            self.ended = True
        return self.frames or self.ended

    def send_frame(self, payload=b"", **fields):
        self.poll()
        granted, self.to_grant = self.to_grant, 0
        return self.send_bytes(wire.frame(payload, **{"credit": granted} | fields))

    def send_frames(self, frames):
        """Each is bytes, or (payload, fields)."""
        return all(self.send_bytes(one) if isinstance(one, bytes) else self.send_frame(one[0], **one[1])
                   for one in frames)

    def send_message(self, port, payload, size=wire.FRAGMENT, **fields):
        """Returns its number."""
        self.peer.sequence += 1
        fields = {"sequence": self.peer.sequence, "sport": Peer.PORT, "dport": port} | fields
        check(self.send_frames(wire.fragments(payload, size, **fields)), "the connection ended under a good message")
        return fields["sequence"]

    def next_message(self):
        self.until(lambda: self.messages or self.ended, "a message")
        check(self.messages, "the connection ended before a message came")
        return self.messages.popleft()

    def wait_for_ack(self, sequence):
        self.until(lambda: any(header.ack >= sequence for header, _ in self.frames), f"an ack of {sequence}")

    def wait_for_end(self, seconds=PATIENCE):
        self.until(lambda: self.ended, "the module to drop the connection", seconds)
        self.close()

    def ends_within(self, seconds):
        end = time.monotonic() + seconds
        self.until(lambda: self.ended or time.monotonic() > end, "time to pass", seconds + PATIENCE)
        return self.ended


class Peer(Remote):
    PORT = 700
    constants = ("name",)

    def __init__(self, host, remote):
        if module.loaded():
            module.unload()
        if not module.loaded("rdma_ucm"):
            system.run("modprobe -a rdma_ucm ib_uverbs")
        ipv6 = ":" in remote
        self.local, self.remote = host.address6 if ipv6 else host.address, remote
        self.port, self.address_bytes = (IPV6_PORTS[host.link], 16) if ipv6 else (wire.IPV4_PORT, 4)
        self.name = self.local, self.PORT
        # iWARP does not retry a send that finds no receive.
        self.credits = RECEIVES - 2 if host.link == "siw" else 0
        self.link = host.link
        self.sequence = 0
        self.listener = None

    def offer(self, **fields):
        return wire.Offer(**{"source": self.local, "target": self.remote, "credits": self.credits} | fields)

    def request(self, data=None, receives=RECEIVES, **fields):
        """Sends a connect request, and leaves its answer unread."""
        data = wire.pack_offer(self.offer(**fields)) if data is None else data
        return Link(self, verbs.Endpoint.dial(self.local, self.remote, self.port, receives, data))

    def attempt(self, data=None, **fields):
        """One connect request: the link, whose their_offer() is None if it was refused."""
        link = self.request(data, **fields)
        event = link.endpoint.event()
        check(event, "a connect request got no answer")
        if event.type == verbs.ESTABLISHED:
            link.theirs = wire.parse_offer(event.data, self.address_bytes)
            link.count_credits(self.offer(**fields))
        else:
            link.rejection = event.data
            link.close()
        return link

    def connect(self, speak_first=True, **fields):
        """Tries again as a real peer would, since a request can meet the module's own attempt or shutdown."""
        def accepted():
            link = self.attempt(**fields)
            return link.theirs and link
        link = wait_for(accepted, "a connect request to be accepted")
        if speak_first:
            link.send_frame()
        return link

    def listen(self):
        self.listener = verbs.Endpoint.listen(self.local, self.port)

    def next_request(self, seconds=PATIENCE):
        event = self.listener.event(seconds)
        check(event and event.type == verbs.CONNECT_REQUEST, f"no connect request came within {seconds} s")
        return Link(self, event.request, wire.parse_offer(event.data, self.address_bytes))

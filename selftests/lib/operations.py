# SPDX-License-Identifier: GPL-2.0
"""RDMA from a test's point of view: a region on one host, and a buffer on the other to move its bytes."""
from . import adapter, uapi
from .checks import check, check_equal
from .memory import Buffer
from .traffic import connect
from .uapi import NOTIFY, Status


def read_one_byte(sock, to, cookie):
    """Returns the text of its message. A fault that a test has injected may drop the first tries."""
    sink = Buffer(uapi.PAGE)
    for text in b"collected 1", b"collected 2", b"collected 3":
        sock.rdma(to, uapi.READ | uapi.FENCE | NOTIFY, cookie, [(sink.address, 1)], data=text)
        if (status := sock.status()) != Status.DROPPED:
            break
    check_equal(status, Status.SUCCESS, "status")
    return text


class Target:
    """Host owner lends memory, and host user reads and writes it."""

    def __init__(self, user, owner, size, connects=True, **options):
        self.link = user.link
        # iWARP answers with a Terminate for the whole connection, which names no request. The C module may end the
        # connection before its device has answered.
        self.refusal_may_be_lost = user.link == "siw" or not owner.ours
        self.user, self.owner = connect(user, owner, **options) if connects else (user.socket(), owner.socket())
        self.local, self.remote = user.buffer(size), owner.buffer(size)
        self.cookie = None

    def register(self, offset=0, length=None, flags=0):
        """Registers part of the owner's buffer in the way that both modules can."""
        length = length or self.remote.size - offset
        self.cookie = self.owner.send_mapping_patiently(self.user.name, self.remote.address + offset, length, flags)
        check_equal(self.user.expect(b"").cookie, self.cookie, "the cookie that arrived")
        return self.cookie

    def start(self, flags, pieces, remote_offset=0, token=1, data=b""):
        """pieces are (offset, length) in the local buffer."""
        pieces = [(self.local.address + offset, length) for offset, length in pieces]
        self.user.rdma(self.owner.name, flags, self.cookie, pieces, remote_offset, token, data)

    def transfer(self, direction, pieces, remote_offset=0):
        """One operation that must succeed, with the message that follows it."""
        self.start(direction | NOTIFY, pieces, remote_offset, data=b"moved")
        check_equal(self.user.status(), Status.SUCCESS, "status")
        self.owner.expect(b"moved")

    def collect(self):
        """With bounce buffers, the owner sees a silent write or an atomic only after a read or write with a message."""
        if adapter.BOUNCES:
            last = self.user.call(read_one_byte, self.owner.name, self.cookie)
            while (text := self.owner.receive().data) != last:
                check(text.startswith(b"collected"), f"an unexpected message: {text[:40]}")

    def refused(self, direction, pieces, remote_offset=0):
        """One operation that the owner's device must refuse."""
        self.start(direction | NOTIFY, pieces, remote_offset, data=b"must not arrive")
        self.expect_refusal()

    def expect_refusal(self):
        status = self.user.status()
        allowed = (Status.REMOTE_ERROR, Status.DROPPED) if self.refusal_may_be_lost else (Status.REMOTE_ERROR,)
        check(status in allowed, f"a forbidden access completed with {status!r}")

    def round_trip(self, length, seed, offset=0):
        """Writes to the start of the region, which is at offset in the owner's buffer, and reads it back."""
        self.local.fill(0, length, seed)
        self.transfer(uapi.WRITE, [(0, length)])
        self.remote.expect_part(offset, length, seed)
        self.remote.fill(offset, length, seed + 1)
        self.transfer(uapi.READ, [(0, length)])
        self.local.expect_part(0, length, seed + 1)

    def atomic(self, kind, *operands, remote_offset=0):
        """One atomic, fetching into the first local word. Returns its status."""
        self.user.atomic(self.owner.name, kind, self.cookie, self.local.address, operands, remote_offset,
                         NOTIFY | uapi.SILENT)
        return self.user.status()

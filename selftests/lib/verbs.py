# SPDX-License-Identifier: GPL-2.0
"""A user-space RDMA endpoint, on verbs_peer.c."""
import collections
import ctypes
import errno
import functools

from . import adapter, system
from .checks import PATIENCE, check, check_equal, wait_for

CONNECT_REQUEST = 4
REJECTED = 8
ESTABLISHED = 9
DISCONNECTED = 10
RECEIVE_BYTES = 72 * 1024
PORT_TRIES = 32

Event = collections.namedtuple("Event", "type data request")


class RawEvent(ctypes.Structure):
    _fields_ = [("type", ctypes.c_int), ("status", ctypes.c_int), ("length", ctypes.c_int),
                ("data", ctypes.c_ubyte * 256), ("request", ctypes.c_void_p)]


@functools.cache
def library():
    adapter.skip_unless_programs_have_verbs()
    loaded = ctypes.CDLL(system.built_file("verbs_peer.so"), use_errno=True)
    loaded.peer_listen.restype = loaded.peer_resolve.restype = ctypes.c_void_p
    return loaded


class Endpoint:
    def __init__(self, handle):
        if not handle:
            system.raise_errno()
        self.handle = ctypes.c_void_p(handle)
        self.room = ctypes.create_string_buffer(RECEIVE_BYTES)

    @classmethod
    def listen(cls, address, port):
        return cls(library().peer_listen(address.encode(), b"%d" % port))

    @classmethod
    def dial(cls, source, target, port, receives, data):
        """Sends a request. siw cannot, from a local port that TCP happens to be using."""
        for tries_left in reversed(range(PORT_TRIES)):
            endpoint = cls(library().peer_resolve(source.encode(), target.encode(), b"%d" % port))
            endpoint.prepare(receives)
            try:
                endpoint.invoke("connect", data, len(data))
                return endpoint
            except OSError as error:
                endpoint.close()
                if not tries_left or error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                    raise

    def invoke(self, name, *args):
        check(self.handle, "the endpoint is closed")
        result = getattr(library(), f"peer_{name}")(self.handle, *args)
        if result < 0:
            system.raise_errno()
        return result

    def event(self, seconds=PATIENCE):
        raw = RawEvent()
        if not self.invoke("event", int(1000 * seconds), ctypes.byref(raw)):
            return None
        return Event(raw.type, bytes(raw.data)[:raw.length], raw.request and Endpoint(raw.request))

    def prepare(self, receives):
        self.invoke("prepare", receives)

    def accept(self, data):
        self.invoke("accept", data, len(data))

    def reject(self, data):
        self.invoke("reject", data, len(data))

    def send(self, frame):
        """Raises ConnectionResetError if the connection has ended, as receive does."""
        self.invoke("send", frame, len(frame))
        wait_for(self.has_sent, "a send to complete")

    def nudge(self):
        self.invoke("nudge")
        wait_for(self.has_sent, "a nudge to complete")

    def share(self, length):
        """Makes self.shared, and returns the key and the address by which the other end can read it."""
        self.shared, key = ctypes.create_string_buffer(length), ctypes.c_uint32()
        self.invoke("share", self.shared, length, ctypes.byref(key))
        return key.value, ctypes.addressof(self.shared)

    def read(self, key, address, length):
        """An RDMA read, through self.shared."""
        self.invoke("read", ctypes.c_uint64(address), ctypes.c_uint32(key), length)
        wait_for(self.has_sent, "a read to complete")
        return self.shared[:length]

    def has_sent(self):
        """On RoCE a disconnect leaves the QP as it is, retrying for a long time."""
        if self.invoke("sent"):
            return True
        if event := self.event(0):
            check_equal(event.type, DISCONNECTED, "CM event")
            raise ConnectionResetError
        return False

    def receive(self):
        length = ctypes.c_int()
        return self.room[:length.value] if self.invoke("receive", self.room, ctypes.byref(length)) else None

    def close(self):
        if self.handle:
            library().peer_close(self.handle)
        self.handle = None

# SPDX-License-Identifier: GPL-2.0
"""An AF_RDS socket, with its control messages."""
import collections
import ctypes
import errno
import fcntl
import socket
import struct

from . import adapter, lending, system, uapi
from .checks import PATIENCE, check, check_equal, wait_for
from .pattern import check_bytes
from .remote import Remote

Message = collections.namedtuple("Message", "data sender cookie")


def unless_busy(function, *args):
    """The function's result in a list, or an empty list for EAGAIN."""
    try:
        return [function(*args)]
    except BlockingIOError:
        return []


class Socket(Remote):
    """Destinations are (address, port); the scope of a link-local one is this socket's own."""

    constants = ("name",)

    def __init__(self, address, port=0, tos=0, scope=0, send_buffer=2 * uapi.MIB, receive_buffer=8 * uapi.MIB,
                 transport=uapi.TRANSPORT_IB):
        self.suffix = (0, scope) if ":" in address else ()
        # Python takes only IPv4 addresses for AF_RDS, so it is told that the socket is of the address's family.
        self.sock = socket.socket(socket.AF_INET6 if self.suffix else socket.AF_INET, socket.SOCK_SEQPACKET, 0,
                                  socket.socket(uapi.AF_RDS, socket.SOCK_SEQPACKET).detach())
        self.messages = collections.deque()
        self.notifications = collections.deque()
        self.uncongested = 0
        self.room = self.last_peer = None
        try:
            self.sock.setsockopt(socket.SOL_SOCKET, uapi.SO_SNDBUFFORCE, send_buffer)
            self.sock.setsockopt(socket.SOL_SOCKET, uapi.SO_RCVBUFFORCE, receive_buffer)
            self.set_patience(PATIENCE)
            if transport is not None:
                self.set_option(uapi.TRANSPORT, transport)
            self.sock.bind((address, port, *self.suffix))
            if tos:
                fcntl.ioctl(self.sock, uapi.SIOCRDSSETTOS, bytes([tos]))
        except OSError:
            self.sock.close()
            raise
        self.name = (address, self.sock.getsockname()[1])

    def close(self):
        self.sock.close()

    def set_patience(self, seconds):
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            self.sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))

    def set_option(self, option, value):
        self.sock.setsockopt(uapi.SOL_RDS, option, value)

    def transport(self):
        return self.sock.getsockopt(uapi.SOL_RDS, uapi.TRANSPORT)

    def send(self, to, data=b"", control=(), flags=0):
        self.last_peer = to
        control = [(uapi.SOL_RDS, kind, value) for kind, value in control]
        check_equal(self.sock.sendmsg([data], control, flags, (*to, *self.suffix)), len(data), "bytes sent")

    def cancel(self, to):
        address = struct.pack("=H", socket.AF_INET) + struct.pack("!H4s8x", to[1], socket.inet_aton(to[0]))
        self.set_option(uapi.CANCEL_SENT_TO, address)

    def take_one(self, flags=0):
        """One recvmsg, filed under messages or notifications."""
        self.room = self.room or memoryview(bytearray(uapi.MIB + 1))
        length, control, _, sender = self.sock.recvmsg_into([self.room], 1024, flags)
        cookie, is_message = None, True
        # The core gives the notifications of one call newest first.
        for _, kind, value in reversed(control):
            if kind == uapi.CMSG_RDMA_STATUS:
                token, status = struct.unpack_from("=Qi", value)
                self.notifications.append((token, uapi.Status(status)))
                is_message = False
            elif kind == uapi.CMSG_CONG_UPDATE:
                self.uncongested |= int.from_bytes(value, "little")
                is_message = False
            elif kind == uapi.CMSG_RDMA_DEST:
                cookie = int.from_bytes(value, "little")
        if is_message:
            self.messages.append(Message(bytes(self.room[:length]), sender[:2], cookie))

    def receive(self):
        while not self.messages:
            self.take_one()
        return self.messages.popleft()

    def expect(self, data, sender=None):
        message = self.receive()
        check_bytes(message.data, data, "the next message")
        if sender:
            check_equal(message.sender, sender, "its sender")
        return message

    def notification(self):
        while not self.notifications:
            self.take_one()
        return self.notifications.popleft()

    def status(self, token=1):
        """The status in the next notification, which must be for this token."""
        found, status = self.notification()
        check_equal(found, token, "token of the next notification")
        return status

    def congestion_update(self):
        while not self.uncongested:
            self.take_one()
        return self.uncongested

    def pending(self):
        """Takes the messages and the notifications that have come so far."""
        while unless_busy(self.take_one, socket.MSG_DONTWAIT):
            pass
        found = list(self.messages), list(self.notifications)
        self.messages.clear()
        self.notifications.clear()
        return found

    def expect_nothing(self):
        check_equal(self.pending(), ([], []), "unexpected messages and notifications")

    def receive_into(self, lengths, flags=0):
        """One recvmsg into buffers of these lengths: its result, what they hold, and whether it was cut."""
        buffers = [bytearray(length) for length in lengths]
        length, _, result_flags, _ = self.sock.recvmsg_into(buffers, 0, flags)
        return length, b"".join(buffers)[:length], bool(result_flags & socket.MSG_TRUNC)

    def receive_at(self, address, length):
        if system.libc.recv(self.sock.fileno(), ctypes.c_void_p(address), ctypes.c_size_t(length), 0) < 0:
            system.raise_errno()

    def get_mr(self, address, length, flags=0, destination=None):
        adapter.skip_unless_lendable(address, length)
        return self.try_get_mr(address, length, flags, destination)

    def try_get_mr(self, address, length, flags=0, destination=None):
        cookie = ctypes.c_uint64()
        arguments = struct.pack("=4Q", address, length, ctypes.addressof(cookie), flags)
        if destination:
            storage = struct.pack("=H2x4s120x", socket.AF_INET, socket.inet_aton(destination))
            self.set_option(uapi.GET_MR_FOR_DEST, storage + arguments)
        else:
            self.set_option(uapi.GET_MR, arguments)
        lending.note(self, cookie.value, address, length)
        return cookie.value

    def get_mr_patiently(self, *args):
        return wait_for(lambda: unless_busy(self.get_mr, *args), "a free region")[0]

    def send_mapping(self, to, address, length, flags=0, data=b""):
        """Registers memory with RDS_CMSG_RDMA_MAP, and returns the cookie that went with the message."""
        adapter.skip_unless_lendable(address, length)
        cookie = ctypes.c_uint64()
        arguments = struct.pack("=4Q", address, length, ctypes.addressof(cookie), flags)
        self.send(to, data, [(uapi.CMSG_RDMA_MAP, arguments)])
        lending.note(self, cookie.value, address, length)
        return cookie.value

    def send_mapping_patiently(self, *args):
        return wait_for(lambda: unless_busy(self.send_mapping, *args), "RDS_CMSG_RDMA_MAP to be accepted")[0]

    def send_cookie(self, to, cookie, data=b""):
        self.send(to, data, [(uapi.CMSG_RDMA_DEST, struct.pack("=Q", cookie))])

    def free_mr(self, cookie, flags=0):
        lending.forget(cookie)
        self.set_option(uapi.FREE_MR, struct.pack("=QQ", cookie, flags))

    def holds_mr(self, cookie):
        """Frees the region, and says whether the socket still had it."""
        try:
            self.free_mr(cookie)
            return True
        except OSError as error:
            check(error.errno == errno.EINVAL, f"RDS_FREE_MR: {error}")
            return False

    def rdma(self, to, flags, cookie, pieces, remote_offset=0, token=1, data=b""):
        """Starts a read or write between the peer's region and the local pieces, each (address, length)."""
        vectors = ctypes.create_string_buffer(b"".join(struct.pack("=QQ", *piece) for piece in pieces))
        arguments = struct.pack("=7Q", cookie, remote_offset & uapi.ALL_BITS, sum(length for _, length in pieces),
                                ctypes.addressof(vectors), len(pieces), flags, token)
        self.send(to, data, [(uapi.CMSG_RDMA_ARGS, arguments)])

    def atomic(self, to, kind, cookie, result_address, operands, remote_offset=0, flags=uapi.NOTIFY, token=1, data=b""):
        operands = (*operands, 0, 0, 0)[:4]
        arguments = struct.pack("=9Q", cookie, result_address, remote_offset, *operands, flags, token)
        self.send(to, data, [(kind, arguments)])

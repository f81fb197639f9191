# SPDX-License-Identifier: GPL-2.0
"""A bare generic netlink socket, for requests that rdsctl would never send."""
import os
import socket
import struct

from .checks import PATIENCE
from .uapi import KIB

NETLINK_GENERIC = 16
REQUEST, ACK, DUMP = 1, 4, 0x300
ERROR, DONE, CONTROLLER = 2, 3, 16
GET_FAMILY, FAMILY_ID, FAMILY_NAME = 3, 1, 2


def attribute(kind: int, value: bytes = b"") -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def attributes(data: bytes) -> dict[int, bytes]:
    found = {}
    while data:
        length, kind = struct.unpack_from("HH", data)
        found[kind & 0x3fff] = data[4:length]
        data = data[length + -length % 4:]
    return found


class Netlink(socket.socket):
    """It belongs to the namespace and the user of the thread that makes it."""

    def __init__(self, family_id: int) -> None:
        super().__init__(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_GENERIC)
        self.family_id, self.datagrams = family_id, 0
        self.settimeout(PATIENCE)

    def request(self, command: int, payload: bytes = b"", flags: int = ACK) -> None:
        header = struct.pack("IHHIIBBH", 20 + len(payload), self.family_id, REQUEST | flags, 0, 0, command, 1, 0)
        self.send(header + payload)

    def replies(self) -> list[dict[int, bytes]]:
        found: list[dict[int, bytes]] = []
        while True:
            data = self.recv(8 * KIB)
            self.datagrams += 1
            while data:
                length, kind = struct.unpack_from("IH", data)
                if kind in (ERROR, DONE):
                    if code := -struct.unpack_from("i", data, 16)[0]:
                        raise OSError(code, os.strerror(code))
                    return found
                found.append(attributes(data[20:length]))
                data = data[length:]

    def ask(self, command: int, payload: bytes = b"", flags: int = ACK) -> list[dict[int, bytes]]:
        self.request(command, payload, flags)
        return self.replies()


def family_id(name: str) -> int:
    with Netlink(CONTROLLER) as controller:
        (reply,) = controller.ask(GET_FAMILY, attribute(FAMILY_NAME, name.encode() + b"\0"))
    return int(struct.unpack("H", reply[FAMILY_ID])[0])

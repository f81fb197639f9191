#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Gives SMC a user EID. Without one it does not use RoCEv2, and falls back to TCP."""
import os
import socket
import struct

NETLINK_GENERIC, REQUEST_AND_ACK, ERROR = 16, 5, 2
CONTROLLER, GET_FAMILY, FAMILY_ID, FAMILY_NAME = 16, 3, 1, 2
ADD_UEID, EID_ENTRY, EID_BYTES = 10, 1, 32
HEADER = struct.Struct("=IHHII")


def ask(family: int, command: int, attribute: int, text: str) -> dict[int, bytes]:
    """Sends a command with one string, and returns the attributes of the answer."""
    value = text.encode() + b"\0"
    body = struct.pack("=BBxxHH", command, 1, 4 + len(value), attribute) + value + bytes(-len(value) % 4)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_GENERIC) as link:
        link.send(HEADER.pack(HEADER.size + len(body), family, REQUEST_AND_ACK, 0, 0) + body)
        answer = link.recv(1 << 16)
    if HEADER.unpack_from(answer)[1] == ERROR:
        if error := -struct.unpack_from("=i", answer, HEADER.size)[0]:
            raise OSError(error, os.strerror(error))
        return {}
    found, rest = {}, answer[HEADER.size + 4:]
    while rest:
        length, kind = struct.unpack_from("=HH", rest)
        found[kind], rest = rest[4:length], rest[length + -length % 4:]
    return found


if __name__ == "__main__":
    (smc,) = struct.unpack("=H", ask(CONTROLLER, GET_FAMILY, FAMILY_NAME, "SMC_GEN_NETLINK")[FAMILY_ID])
    ask(smc, ADD_UEID, EID_ENTRY, "BENCH".ljust(EID_BYTES))

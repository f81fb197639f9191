# SPDX-License-Identifier: GPL-2.0
"""The handshake that gives a TCP connection an RDMA connection, written without the module's code."""
import socket
import struct
from typing import NamedTuple

from .sdp_peer import BUFFERS, HELLO, HELLO_LAYOUT, SIZE, Hello, hello_ack, packed
from .stream import Address, Stream
from .uapi import ALL_BITS

OFFER_ROLE, ANSWER_ROLE, CONFIRM_ROLE = 1, 2, 3
# Version, destination port, number, nonce and proof, in a Hello. Nonce and proof, in a HelloAck.
OFFER_AT, OFFER = 64, struct.Struct("!BxHIQQ")
ANSWER_AT, ANSWER = 24, struct.Struct("!QQ")
PROOF = struct.Struct("!Q")
TCP_REPAIR, TCP_REPAIR_QUEUE, TCP_QUEUE_SEQ = 19, 20, 21
TCP_RECV_QUEUE, TCP_SEND_QUEUE, TCP_REPAIR_OFF_NO_WP = 1, 2, -1


def siphash24(k0: int, k1: int, data: bytes) -> int:
    v = [k0 ^ 0x736f6d6570736575, k1 ^ 0x646f72616e646f6d, k0 ^ 0x6c7967656e657261, k1 ^ 0x7465646279746573]

    def rotated(word: int, bits: int) -> int:
        return (word << bits | word >> 64 - bits) & ALL_BITS

    def mix(rounds: int) -> None:
        for to, by, bits, turn in [(0, 1, 13, 32), (2, 3, 16, 0), (0, 3, 21, 0), (2, 1, 17, 32)] * rounds:
            total = v[to] + v[by] & ALL_BITS
            v[by] = rotated(v[by], bits) ^ total
            v[to] = rotated(total, turn)
    for (word,) in struct.iter_unpack("<Q", data + bytes(7 - len(data) % 8) + bytes([len(data) % 256])):
        v[3] ^= word
        mix(2)
        v[0] ^= word
    v[2] ^= 0xff
    mix(4)
    return v[0] ^ v[1] ^ v[2] ^ v[3]


def next_sequences(sock: Stream) -> tuple[int, int]:
    """Those of the next byte that a plain TCP socket sends, and of the next that arrives."""
    found = []
    sock.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, 1)
    for queue in TCP_SEND_QUEUE, TCP_RECV_QUEUE:
        sock.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR_QUEUE, queue)
        found.append(sock.getsockopt(socket.IPPROTO_TCP, TCP_QUEUE_SEQ) % 2**32)
    sock.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, TCP_REPAIR_OFF_NO_WP)
    return found[0], found[1]


def patched(data: bytes, at: int, field: bytes) -> bytes:
    return data[:at] + field + data[at + len(field):]


def resume_record(first: int, offset: int) -> bytes:
    return struct.pack("!BQ", first ^ 0xff, offset)


class Offer(NamedTuple):
    source: Address
    destination: Address
    # The sequence numbers of the source's first byte, and of the destination's.
    key: tuple[int, int]
    number: int = 1
    nonce: int = 0x0123456789abcdef

    def proof(self, role: int, passive_nonce: int = 0) -> int:
        ends = [packed(ip if ":" in ip else f"::ffff:{ip}") + port.to_bytes(2)
                for ip, port, *_ in (self.source, self.destination)]
        return siphash24(*self.key, struct.pack("!B18s18sIQQ", role, *ends, self.number, self.nonce, passive_nonce))

    def encode(self, proof: int | None = None, version: int = 1) -> bytes:
        hello = Hello(HELLO, 0, BUFFERS, 92, 0, 0, 0x22, 0x60 if ":" in self.source[0] else 0x40, 1, SIZE, SIZE,
                      self.source[1], packed(self.source[0]), packed(self.destination[0]), 0)
        proof = self.proof(OFFER_ROLE) if proof is None else proof
        return patched(HELLO_LAYOUT.pack(*hello), OFFER_AT,
                       OFFER.pack(version, self.destination[1], self.number, self.nonce, proof))

    def answer(self, nonce: int, proof: int | None = None) -> bytes:
        proof = self.proof(ANSWER_ROLE, nonce) if proof is None else proof
        return patched(hello_ack(), ANSWER_AT, ANSWER.pack(nonce, proof))

# SPDX-License-Identifier: GPL-2.0
"""RDS's frames and private data, written apart from the module's own code so that each checks the other."""
import collections
import ipaddress
import struct

from .checks import check

IPV4_PORT = 18634
FRAGMENT = 4096
MAP_BYTES = 8192
CONGESTION = 0x01
ACK_REQUIRED = 0x02
RETRANSMITTED = 0x04
PACKED = 0x40
CONTROL = 0x80

MARKER = 0xa1
PACK, WINDOW, HEARTBEAT, INCARNATION, LARGE_FRAGMENTS = 1, 2, 4, 8, 16
HELLO, FILL = 1, 2
RECORD = struct.Struct("!QHHHBx")

HEADER = struct.Struct("!QQIHHBB4sH16s")
Header = collections.namedtuple("Header", "sequence ack length sport dport flags credit padding checksum extensions",
                                defaults=(0, 0, 0, 0, 0, 0, 0, bytes(4), 0, bytes(16)))

OFFER = struct.Struct("!BBHBBHQI4s")
Offer = collections.namedtuple("Offer", "source target major minor minors tos serial fragment ack credits marker",
                               defaults=(3, 1, 3, 0, 0, 0, 0, 0, bytes(4)))


def ones_complement_sum(data):
    return sum(struct.unpack(f"!{len(data) // 2}H", data)) % 0xffff or 0xffff


def frame(payload=b"", **fields):
    """A frame whose length and checksum are right unless fields say otherwise."""
    header = Header(**{"length": len(payload)} | fields)
    if "checksum" not in fields:
        header = header._replace(checksum=0xffff - ones_complement_sum(HEADER.pack(*header)))
    return HEADER.pack(*header) + payload


def fragments(payload, size=FRAGMENT, **fields):
    """A message as [(payload, fields)], one for each frame."""
    fields = {"length": len(payload)} | fields
    return [(payload[at:at + size], fields) for at in range(0, len(payload) or 1, size)]


def parse_frame(data):
    check(len(data) >= HEADER.size, f"a frame of {len(data)} bytes")
    check(ones_complement_sum(data[:HEADER.size]) == 0xffff, f"a bad checksum in {data[:HEADER.size].hex()}")
    return Header(*HEADER.unpack_from(data)), data[HEADER.size:]


def marker(extensions, fragment_log2=12, window=0):
    return bytes([MARKER, extensions, fragment_log2, window])


def control(kind, value, payload=b""):
    return payload, {"flags": CONTROL, "extensions": struct.pack("!BQ7x", kind, value)}


def record(sequence, sport, dport, payload, flags=0):
    return RECORD.pack(sequence, len(payload), sport, dport, flags) + payload


def unpack(data):
    """The messages of a pack, each as (header, payload)."""
    while data:
        sequence, length, sport, dport, flags = RECORD.unpack_from(data)
        payload, data = data[RECORD.size:RECORD.size + length], data[RECORD.size + length:]
        check(len(payload) == length, "a record overruns its pack")
        yield Header(sequence, 0, length, sport, dport, flags), payload


def pack_offer(offer):
    return b"".join(ipaddress.ip_address(address).packed for address in offer[:2]) + OFFER.pack(*offer[2:])


def parse_offer(data, address_bytes=4):
    check(len(data) >= 2 * address_bytes + OFFER.size, f"private data of {len(data)} bytes")
    source, target = (str(ipaddress.ip_address(data[at:at + address_bytes])) for at in (0, address_bytes))
    return Offer(source, target, *OFFER.unpack_from(data, 2 * address_bytes))

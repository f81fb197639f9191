# SPDX-License-Identifier: GPL-2.0
"""RDS frames that must end their connection, each as (name, drop reason, frames)."""
from . import wire
from .peer import Peer
from .uapi import MIB
from .wire import FRAGMENT

FULL = b"\xbd" * FRAGMENT


def fatal_frames(port):
    good = {"sequence": 1 << 20, "sport": Peer.PORT, "dport": port}
    first = (FULL, good | {"length": 2 * FRAGMENT})
    whole = wire.frame(b"payload", **good)
    yield "no bytes", "short_frame", [b""]
    yield "one byte", "short_frame", [whole[:1]]
    yield "cut header", "short_frame", [whole[:wire.HEADER.size - 1]]
    yield "bad checksum", "bad_checksum", [whole[:7] + b"\x55" + whole[8:]]
    yield "bad checksum in a continuation", "bad_checksum", [first, wire.frame(FULL, checksum=1, **first[1])]
    yield "claims 1 MiB and a byte", "oversized_message", [(FULL, good | {"length": MIB + 1})]
    yield "claims 4 GiB", "oversized_message", [(FULL, good | {"length": 0xffffffff})]
    yield "header without its payload", "short_frame", [(b"", good | {"length": 100})]
    yield "short only fragment", "short_frame", [(FULL[:99], good | {"length": 100})]
    yield "short first fragment", "short_frame", [(FULL[:-1], first[1]), first]
    yield "short last fragment", "short_frame", [first, (FULL[:-1], first[1])]
    yield "longer than it claims", "long_frame", [(FULL[:100], good | {"length": 10})]
    for field in "sequence", "length", "sport", "dport":
        wrong = (FULL, first[1] | {field: first[1][field] ^ 1})
        yield f"continuation with another {field}", "bad_continuation", [first, wrong]
    # The device may notice these before the module can.
    yield "larger than a fragment", "", [(FULL + b"x", good)]
    yield "larger than any buffer", "", [(FULL * 50, good)]

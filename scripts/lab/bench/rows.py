# SPDX-License-Identifier: GPL-2.0
"""The benchmark's workloads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from ..report import LabError


@dataclass(frozen=True)
class Stage:
    """Where rows run. Those of one stage share a boot."""

    variables: tuple[tuple[str, str], ...] = ()
    transport: str = "rdma"
    extensions: bool = True
    wall_clock: bool = False
    # Sets apart rows that leave connections behind, or that must find none.
    apart: str = ""


@dataclass(frozen=True)
class Row:
    name: str
    flags: str
    stage: Stage = Stage()
    # The least that C ÷ ours should be, in the host's instructions.
    goal: float | None = None

    @property
    def is_counted(self) -> bool:
        return self.stage.apart not in ("bursts", "memory", "scale") and not self.stage.wall_clock

    @property
    def is_sampled(self) -> bool:
        return self.is_counted and self.stage.transport in ("rdma", "socket")

    @property
    def is_tcp(self) -> bool:
        return self.name.startswith(("socket/tcp/", "socket/unmoved/"))


def plain(pattern: str, size: str, count: int, goal: float | None = None) -> Row:
    return Row(f"{pattern}-{size}", f"--pattern {pattern} --size {size} --count {count}", goal=goal)


# Each count makes about a billion instructions on the C module.
MAIN = [
    plain("stream", "64", 35840, 1.35),
    plain("stream", "100", 35840, 1.35),
    plain("stream", "1k", 35840),
    plain("stream", "8000", 10240, 1.2),
    plain("stream", "8k", 10240, 1.2),
    plain("stream", "64k", 1792, 1.25),
    plain("stream", "70000", 1792, 1.25),
    plain("stream", "1m", 128, 1.25),
    plain("round-trip", "64", 8000, 1.15),
    plain("round-trip", "100", 8000, 1.15),
    plain("round-trip", "8k", 4000),
    plain("rdma-read", "8k", 4000, 1.0),
    plain("rdma-write", "8k", 4000, 1.0),
    plain("rdma-read", "1m", 256, 1.0),
    plain("rdma-write", "1m", 256, 1.0),
]
MESSAGES = ["stream-64", "stream-8k", "stream-64k", "round-trip-64"]


def moved(prefix: str, stage: Stage, names: Sequence[str] = (), goal: float | None = None) -> list[Row]:
    return [replace(row, name=f"{prefix}/{row.name}", stage=stage, goal=goal)
            for row in MAIN if not names or row.name in names]


SOCKETS = Stage(transport="socket")
# Each kind of stream socket, and its heading. Ours is first, and all but the last use RDMA.
FAMILIES = {"sdp": "SDP", "rsockets": "rsockets", "smc": "SMC-R", "tcp": "TCP"}
SOCKET_LOADS = {
    "round-trip-64": "--count 8000 --size 64 --round-trip",
    "stream-64": "--count 160000 --size 64",
    "stream-64k": "--count 4800 --size 64k",
    "stream-1m": "--count 300 --size 1m",
}
# The most that SDP should cost the host, as a multiple of the cheapest other that uses RDMA.
SOCKET_GOAL = 1.0
CONNECT = "connect"
# TCP under sdp-run: its kind and load, the kind that it is held to, and the most that it should cost beside that.
ULP_GOALS = [
    ("unmoved", CONNECT, "tcp", 1.15),
    *(("unmoved", load, "tcp", 1.03) for load in SOCKET_LOADS),
    *(("moved", load, "sdp", 1.05) for load in SOCKET_LOADS),
]


def socket_row(family: str, load: str) -> Row:
    flags = "--count 1000 --connect" if load == CONNECT else f"--buffers 4m {SOCKET_LOADS[load]}"
    return Row(f"socket/{family}/{load}", f"--family {family} {flags}", SOCKETS)


# For the default of zero_copy_threshold: SDP streams of each size of write, with zero copy off and forced on.
ZERO_COPY_SIZES = {"64k": 4800, "256k": 1200, "384k": 800, "512k": 600, "1m": 300}


def zero_copy_row(way: str, size: str) -> Row:
    flags = f"--family sdp --buffers 4m --count {ZERO_COPY_SIZES[size]} --size {size}"
    return Row(f"socket/{way}/stream-{size}", flags, SOCKETS)


# For the default of move_after_bytes: a connection that moves at once, and closes.
MOVE = Row("socket/moved/connect", "--family moved --count 100 --connect", SOCKETS)

BURSTS = Stage(apart="bursts")
# Messages in a burst, and their size: from one frame to many times the receive window, packed and in fragments.
BURST_LOADS = [(1, "64"), (12, "64"), (2000, "64"), (150, "1k"), (7, "8k"), (120, "8k"), (8, "70000"), (40, "64k"),
               (1, "300k"), (3, "1m")]
# The most that the worst burst should take, as a multiple of the median.
BURST_GOAL = 3


def burst_rows(prefix: str, stage: Stage) -> list[Row]:
    return [Row(f"{prefix}burst-{count}x{size}", f"--pattern burst --burst {count} --size {size} --count 40", stage)
            for count, size in BURST_LOADS]


# The C module needs 3 GiB for 256 connections, and lets itself have a third of the memory.
MANY = Stage((("MEMORY", "8192"),), apart="connections")
MEMORY = Row("memory", "", Stage((("MEMORY", "4096"),), apart="memory"))
# Ours alone: the C module would need 23 GiB.
SCALE = Row("scale", "", Stage((("MEMORY", "4096"),), apart="scale"))
ALL = [
    *MAIN,
    Row("mixed-sizes", "--size 64,64,64,200,200,1k,1500,4k,9000,40000 --count 8000"),
    Row("two-way-64", "--pattern two-way --size 64 --count 10000"),
    Row("two-way-8k", "--pattern two-way --size 8k --count 3000"),
    Row("sockets-256", "--sockets 256 --size 64 --count 20480"),
    *(Row(f"connections-{count}/stream-64", f"--connections {count} --size 64 --count 35840", MANY)
      for count in (4, 16, 64)),
    *(Row(f"connections-256/{row.name}", f"--connections 256 {row.flags}", MANY, 1.0)
      for row in MAIN if row.name.startswith("stream")),
    *burst_rows("", BURSTS),
    *burst_rows("siw/", replace(BURSTS, variables=(("LINK", "siw"),))),
    *moved("no-extensions", Stage(extensions=False), goal=1.0),
    *moved("mtu-1500", Stage((("MTU", "1500"),)), MESSAGES),
    *moved("siw", Stage((("LINK", "siw"),))),
    *moved("tcp", Stage(transport="tcp"), MESSAGES),
    *moved("loopback", Stage(transport="loopback"), MESSAGES),
    *moved("verbs", Stage(transport="verbs"), [row.name for row in MAIN if not row.name.startswith("rdma")]),
    *(socket_row(family, load) for family in (*FAMILIES, "unmoved", "moved") for load in SOCKET_LOADS),
    *(zero_copy_row(way, size) for size in ZERO_COPY_SIZES for way in ("copied", "lent")),
    # Last, as they leave sockets in TIME-WAIT.
    *(socket_row(family, CONNECT) for family in ("tcp", "unmoved")),
    MOVE,
    MEMORY,
    SCALE,
    *moved("wall", Stage(wall_clock=True), MESSAGES),
]


def select(patterns: Sequence[str], variable: str) -> list[Row]:
    """`main` stands for the plain rows with default settings."""
    def matches(row: Row, pattern: str) -> bool:
        return row in MAIN if pattern == "main" else fnmatchcase(row.name, pattern)

    for pattern in patterns:
        if not any(matches(row, pattern) for row in ALL):
            raise LabError(f"{variable}={pattern} matches no row: `make bench LIST=1` names them all")
    return [row for row in ALL if not patterns or any(matches(row, pattern) for pattern in patterns)]

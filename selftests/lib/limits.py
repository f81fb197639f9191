# SPDX-License-Identifier: GPL-2.0
"""Acting as an ordinary user, and measuring what the kernel holds."""
import contextlib
import os
from collections.abc import Iterator

from . import system
from .stream import Stream
from .uapi import KIB, PAGE

ROOT, USER, OTHER_USER = 0, 65534, 65533


@contextlib.contextmanager
def as_user(user: int) -> Iterator[None]:
    os.setresuid(user, user, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


@contextlib.contextmanager
def acting_as(uid: int) -> Iterator[None]:
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(ROOT)


def socket_of(uid: int, on_sdp: bool, address: str = "", **options: int) -> Stream:
    with acting_as(uid):
        return Stream(on_sdp, ":" in address).set(**options)


def fields(path: str) -> dict[str, int]:
    return {line.split()[0].rstrip(":"): int(line.split()[1]) for line in system.read(path).splitlines()}


def kernel_memory() -> int:
    """What is neither free nor a program's nor a file's. Free pages on a CPU's own list are not in MemFree."""
    system.write("/proc/sys/vm/stat_refresh", 1)
    info = fields("/proc/meminfo")
    listed = sum(int(line.split()[1]) for line in system.read("/proc/zoneinfo").splitlines() if " count:" in line)
    return (info["MemTotal"] - info["MemFree"] - info["Cached"] - info["AnonPages"]) * KIB - listed * PAGE

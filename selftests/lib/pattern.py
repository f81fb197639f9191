# SPDX-License-Identifier: GPL-2.0
"""Bytes that both hosts can work out from a seed, so that a receiver can check every one."""
import random

from .ksft import KsftFailEx
from .uapi import MIB

STARTS = 524287
NOISE = random.Random(1).randbytes(STARTS + 2 * MIB)


def pattern(seed, length, skip=0):
    start = seed * 7919 % STARTS + skip
    return NOISE[start:start + length]


def check_bytes(found, expected, what):
    if found == expected:
        return
    if len(found) != len(expected):
        raise KsftFailEx(f"{what}: {len(found)} bytes starting {bytes(found[:8]).hex()}, "
                         f"expected {len(expected)} starting {bytes(expected[:8]).hex()}")
    block = next(at for at in range(0, len(found), 256) if found[at:at + 256] != expected[at:at + 256])
    at = next(at for at in range(block, len(found)) if found[at] != expected[at])
    raise KsftFailEx(f"{what}: byte {at} of {len(found)} starts {bytes(found[at:at + 8]).hex()}, "
                     f"expected {bytes(expected[at:at + 8]).hex()}")

# SPDX-License-Identifier: GPL-2.0
"""The regions that this process has lent.

With bounce buffers a program that writes to a lent buffer must send its cookie again, since only that has the core sync
it. `Buffer.write` does so, in a way that no test can tell from a coherent device.
"""
import collections
import contextlib
import struct

from . import adapter, uapi

Region = collections.namedtuple("Region", "socket cookie address length")
regions: list[Region] = []


def note(sock: object, cookie: int, address: int, length: int) -> None:
    if adapter.BOUNCES:
        regions.append(Region(sock, cookie, address, length))


def forget(cookie: int) -> None:
    regions[:] = [region for region in regions if region.cookie != cookie]


def sync_for_device(address: int, length: int) -> None:
    for region in regions:
        if region.address < address + length and address < region.address + region.length and region.socket.last_peer:
            # The first cookie has the region synced, and the second has the message refused.
            with contextlib.suppress(OSError):
                region.socket.send(region.socket.last_peer,
                                   control=[(uapi.CMSG_RDMA_DEST, struct.pack("=Q", region.cookie))] * 2)

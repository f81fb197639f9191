#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Usage: memory.py LOCAL PEER. Prints, as JSON, the kernel memory that connections and unread messages cost.

Both addresses are this host's, and `rdsctl bench serve` listens on PEER. Nothing here presses the kernel
for memory, so what only a shrinker would give back is counted as used.
"""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

SO_RCVBUFFORCE = 33
SETTLE_S = 10
STEPS = (16, 64)
UNREAD_MESSAGES = 20_000


def kernel_bytes() -> int:
    """All memory that is neither free, nor a program's, nor a cache of files."""
    time.sleep(SETTLE_S)
    kib = {name: int(value) for name, value in re.findall(r"(\S+): +(\d+)", Path("/proc/meminfo").read_text())}
    # Each processor keeps a list of free pages, which MemFree leaves out.
    listed = sum(map(int, re.findall(r"count: +(\d+)", Path("/proc/zoneinfo").read_text())))
    others = sum(kib[name] for name in ("MemFree", "Cached", "AnonPages", "PageTables", "SReclaimable"))
    return (kib["MemTotal"] - others) * 1024 - listed * os.sysconf("SC_PAGE_SIZE")


def stream(local: str, peer: str, connections: int, size: str, each: int) -> None:
    subprocess.run(["rdsctl", "bench", "run", "--local", local, "--connections", str(connections), "--size", size,
                    "--count", str(each * connections), peer], check=True, stdout=subprocess.DEVNULL)


def bound(address: str) -> socket.socket:
    end = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
    end.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
    end.bind((address, 0))
    return end


def unread_message(local: str, peer: str) -> float:
    with bound(local) as sender, bound(peer) as idle, bound(peer) as reader:
        def send(count: int) -> int:
            to = idle.getsockname()
            for _ in range(count):
                sender.sendto(bytes(64), to)
            # This arrives after the rest, and the answer acknowledges them all, so the sender's copies go.
            sender.sendto(b"?", reader.getsockname())
            reader.sendto(*reader.recvfrom(1))
            sender.recv(1)
            return kernel_bytes()

        # The first lot uses up what the module had in its caches.
        before = send(UNREAD_MESSAGES)
        cost = (send(UNREAD_MESSAGES) - before) / UNREAD_MESSAGES
        for _ in range(2 * UNREAD_MESSAGES):
            if idle.recv(65, socket.MSG_DONTWAIT) != bytes(64):
                sys.exit("an unread message was damaged")
        return cost


def main(local: str, peer: str) -> None:
    # The first connection also pays for what all of them share, so it is left out.
    stream(local, peer, 1, "64", 1)
    base = kernel_bytes()
    figures = {}
    for added in STEPS:
        stream(local, peer, 1 + added, "64", 1)
        figures[f"idle_end_of_{added}"] = (kernel_bytes() - base) / (2 * added)
    stream(local, peer, 1 + STEPS[-1], "64K", 32)
    figures["idle_end_after_burst"] = (kernel_bytes() - base) / (2 * STEPS[-1])
    figures["unread_message"] = unread_message(local, peer)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])

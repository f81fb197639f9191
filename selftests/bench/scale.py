#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Usage: scale.py LOCAL. Prints, as JSON, what many idle connections cost, and how long they take to come back.

Each lane has both its ends in this guest. There are 256 lanes to an address, so it adds addresses to the other device.
"""

import fcntl
import json
import os
import selectors
import socket
import subprocess
import sys
import time
from pathlib import Path

from memory import bound, kernel_bytes

SIOCRDSSETTOS = 0x89E0
ENDS = (256, 4096)
TYPES_OF_SERVICE = 256
IDLE_S = 20
PATIENCE_S = 60


def add_address(address: str) -> None:
    """The route and the neighbour keep its traffic on the link, though both ends are local."""
    near, far = os.environ["NETDEV_A"], os.environ["NETDEV_B"]
    mac = Path(f"/sys/class/net/{far}/address").read_text().strip()
    for command in (f"address add {address}/32 dev {far}", f"route add {address} dev {near}",
                    f"neighbour add {address} lladdr {mac} dev {near} nud permanent"):
        subprocess.run(["ip", *command.split()], check=True)


def busy_share() -> float:
    def idle_and_all() -> tuple[float, float]:
        uptime, idle = Path("/proc/uptime").read_text().split()
        return float(idle), float(uptime)

    idle_before, before = idle_and_all()
    time.sleep(IDLE_S)
    idle_after, after = idle_and_all()
    return 1 - (idle_after - idle_before) / (after - before)


def send_on_each(senders: list[socket.socket], receivers: list[socket.socket], lanes: int) -> None:
    for lane in range(lanes):
        address, tos = divmod(lane, TYPES_OF_SERVICE)
        senders[tos].sendto(lane.to_bytes(4), receivers[address].getsockname())
    missing = set(range(lanes))
    with selectors.DefaultSelector() as selector:
        for receiver in receivers:
            selector.register(receiver, selectors.EVENT_READ, receiver)
        while missing:
            if not (ready := selector.select(PATIENCE_S)):
                sys.exit(f"{len(missing)} of {lanes} lanes carried nothing")
            for key, _ in ready:
                missing.remove(int.from_bytes(key.data.recv(4)))


def main(local: str) -> None:
    addresses = [f"198.18.0.{number + 1}" for number in range(ENDS[-1] // 2 // TYPES_OF_SERVICE)]
    for address in addresses:
        add_address(address)
    receivers, senders = [bound(address) for address in addresses], [bound(local) for _ in range(TYPES_OF_SERVICE)]
    for tos, sender in enumerate(senders):
        fcntl.ioctl(sender, SIOCRDSSETTOS, bytes([tos]))
    base, figures = kernel_bytes(), {}
    for ends in ENDS:
        send_on_each(senders, receivers, ends // 2)
        found = {"bytes_per_end": (kernel_bytes() - base) / ends, "busy": busy_share()}
        started = time.monotonic()
        Path("/sys/kernel/debug/rds_rdma/reset").write_text("all")
        send_on_each(senders, receivers, ends // 2)
        figures[ends] = found | {"reconnect_s": (time.monotonic() - started) / (ends // 2)}
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])

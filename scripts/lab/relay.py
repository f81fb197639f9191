# SPDX-License-Identifier: GPL-2.0
"""A wire between two guests that loses and delays frames as $SHARE/relay says."""

import asyncio
import random
import re
import struct
import threading
import time
from dataclasses import dataclass, fields
from pathlib import Path

from .guest import listen
from .report import LabError

LENGTH = struct.Struct(">I")
# Like a switch, the relay drops what a stalled guest does not take.
BACKLOG_BYTES = 64 << 20
RTU_OVER_IPV4 = re.compile(
    rb".{12}\x08\x00.{20}"  # Ethernet, IPv4
    rb"..\x12\xb7.{4}"  # UDP to RoCE's port
    rb"\x64.{4}\0\0\x01.{12}"  # A datagram for queue pair 1
    rb".\x07.{14}\x00\x14",  # The connection manager's class, and the attribute
    re.DOTALL)


@dataclass(frozen=True)
class Faults:
    loss: float = 0
    delay_ms: float = 0
    outage: float = 0
    # Loses every ReadyToUse, the third message of InfiniBand's handshake.
    lose_rtu: float = 0

    @staticmethod
    def parse(text: str) -> "Faults":
        limits = dict(zip((field.name for field in fields(Faults)), (100, 60_000, 1, 1)))
        values = {}
        for word in text.split():
            name, _, value = word.partition("=")
            if not (name in limits and value.replace(".", "", 1).isdecimal() and float(value) <= limits[name]):
                raise LabError(f"$SHARE/relay: {word} is not loss=0..100, delay_ms=0..60000, outage=0|1 "
                               "or lose_rtu=0|1")
            values[name] = float(value)
        return Faults(**values)

    def drops(self, frame: bytes, dice: random.Random) -> bool:
        return bool(self.outage or (self.lose_rtu and RTU_OVER_IPV4.match(frame, LENGTH.size))
                    or (self.loss and dice.random() * 100 < self.loss))


def replace(path: Path, text: str) -> None:
    temporary = path.with_name(path.name + ".new")
    temporary.write_text(text)
    temporary.replace(path)


class Relay:
    def __init__(self, run_directory: Path, share: Path, seed: int) -> None:
        self._share = share
        self._faults = Faults()
        self._orders = ""
        self._statistics = ""
        self._forwarded = self._dropped = 0
        self._servers = {role: listen(run_directory / f"relay-{role}") for role in "ab"}
        self._dice = {role: random.Random(f"{seed}{role}") for role in "ab"}
        self._writers: dict[str, asyncio.StreamWriter] = {}
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        for name in ("relay", "relay.applied"):
            (share / name).unlink(missing_ok=True)
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as group:
            tasks = []
            for role, peer in (("a", "b"), ("b", "a")):
                queue: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()
                tasks += [group.create_task(self._take(role, queue)), group.create_task(self._give(peer, queue))]
            await self._closing.wait()
            for task in tasks:
                task.cancel()

    async def _take(self, role: str, queue: asyncio.Queue[tuple[float, bytes]]) -> None:
        with self._servers[role] as server:
            server.setblocking(False)
            while True:
                connection, _ = await self._loop.sock_accept(server)
                reader, self._writers[role] = await asyncio.open_unix_connection(sock=connection)
                try:
                    while True:
                        header = await reader.readexactly(LENGTH.size)
                        frame = header + await reader.readexactly(LENGTH.unpack(header)[0])
                        faults = self._faults
                        if faults.drops(frame, self._dice[role]):
                            self._dropped += 1
                        else:
                            queue.put_nowait((time.monotonic() + faults.delay_ms / 1000, frame))
                except (asyncio.IncompleteReadError, ConnectionError):
                    pass  # The guest is off, and may boot again.
                finally:
                    self._writers.pop(role).close()

    async def _give(self, role: str, queue: asyncio.Queue[tuple[float, bytes]]) -> None:
        while True:
            due, frame = await queue.get()
            if (early := due - time.monotonic()) > 0:
                await asyncio.sleep(early)
            writer = self._writers.get(role)
            if writer and not writer.is_closing() and writer.transport.get_write_buffer_size() < BACKLOG_BYTES:
                writer.write(frame)
                self._forwarded += 1
            else:
                self._dropped += 1

    def poll(self) -> None:
        """Takes new orders from the guests, and tells them the counts."""
        statistics = f"forwarded={self._forwarded} dropped={self._dropped}\n"
        if statistics != self._statistics:
            self._statistics = statistics
            replace(self._share / "relay.stats", statistics)
        try:
            orders = (self._share / "relay").read_text(errors="replace")
        except FileNotFoundError:
            return
        # An empty file is one that is being written.
        if orders and (orders != self._orders or not (self._share / "relay.applied").exists()):
            self._orders = orders
            self._faults = Faults.parse(orders)
            replace(self._share / "relay.applied", orders)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

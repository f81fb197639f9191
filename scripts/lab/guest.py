# SPDX-License-Identifier: GPL-2.0
"""One boot of one guest: its process, its output and its control port."""

import os
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

from . import machine
from .build import Workshop
from .settings import Settings

Sink = Callable[[bytes], None]


def listen(path: Path) -> socket.socket:
    server = socket.socket(socket.AF_UNIX)
    # The name of a socket holds about 100 bytes, and the directory's may be longer.
    directory = os.open(path.parent, os.O_PATH)
    try:
        server.bind(f"/proc/self/fd/{directory}/{path.name}")
    finally:
        os.close(directory)
    server.listen()
    return server


def pump(source: IO[bytes], sink: Sink, whole_lines: bool) -> None:
    with source:
        for chunk in source if whole_lines else iter(lambda: os.read(source.fileno(), 1 << 16), b""):
            sink(chunk)


class Guest:
    def __init__(self, settings: Settings, role: str, boot: int, run_directory: Path) -> None:
        self.settings = settings
        self.role = role
        self.boot = boot
        self.run_directory = run_directory
        self.home = run_directory / f"{role}{boot}"
        self.home.mkdir()
        self.ready = False
        self.status: int | None = None
        self.terminal: socket.socket | None = None
        self._server = listen(self.home / "control")
        self._control: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._pumps: list[threading.Thread] = []

    def start(self, workshop: Workshop, share: Path, command: str | None, extra: Mapping[str, str],
              stdout: Sink, stderr: Sink) -> None:
        """With no command, the guest runs a shell on `self.terminal`."""
        machine.write_environment(self.home, machine.environment(self.settings, self.role, self.boot) | dict(extra))
        if command is None:
            self.terminal = listen(self.home / "terminal")
        else:
            (self.home / "command").write_bytes(os.fsencode(command))
        argv = machine.virtme_command(self.settings, self.role, f"/lab/run/{self.home.name}",
                                      workshop.kernel, terminal=command is None)
        # virtme-ng opens its outputs again by name, which only a pipe takes well.
        self._process = subprocess.Popen(workshop.command(argv, run=self.run_directory, share=share),
                                         stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
                                         start_new_session=True)
        for source, sink in ((self._process.stdout, stdout), (self._process.stderr, stderr)):
            self._pumps.append(threading.Thread(target=pump, args=(source, sink, self.settings.guests > 1)))
            self._pumps[-1].start()
        threading.Thread(target=self._hear, daemon=True).start()

    def _hear(self) -> None:
        try:
            self._control, _ = self._server.accept()
            with self._control.makefile() as lines:
                for line in lines:
                    word, _, rest = line.strip().partition(" ")
                    if word == "ready":
                        self.ready = True
                    elif word == "exit":
                        self.status = int(rest)
        except OSError:
            pass  # The guest is gone, which `running` reports.

    def tell(self, order: str) -> None:
        try:
            if self._control:
                self._control.sendall(f"{order}\n".encode())
        except OSError:
            pass  # As above.

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def console(self) -> str:
        path = self.home / "console"
        return path.read_text(errors="replace") if path.exists() else ""

    def cut_power(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        for thread in self._pumps:
            thread.join()
        for end in (self._server, self._control, self.terminal):
            if end:
                end.close()

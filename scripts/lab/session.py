# SPDX-License-Identifier: GPL-2.0
"""Runs one command in one or two guests, and judges the run."""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from . import console, terminal
from .build import Workshop
from .guest import Guest, Sink
from .relay import Relay
from .report import short_step
from .settings import Settings
from .toolchain import PROJECT

EXCUSED = PROJECT / "selftests/excused.yaml"
BOOT_LIMIT_S = {"stock": 300, "fast": 300, "debug": 900}
POWER_OFF_LIMIT_S = {"stock": 60, "fast": 60, "debug": 180}
DUMP_LIMIT_S = 10
POLL_S = 0.05
SHOWN_REPORTS = 3
SHOWN_LINES = 80
# Set to end the sessions of every thread.
interrupted = threading.Event()


class Trouble(Exception):
    """The guests did not see the command through."""


class Output:
    """Where the guests' output goes: by default, where ours does."""

    def stdout(self, role: str, boot: int) -> Sink:
        return lambda data: self._write(sys.stdout.fileno(), data)

    def stderr(self, role: str, boot: int) -> Sink:
        return lambda data: self._write(sys.stderr.fileno(), data)

    @staticmethod
    def _write(descriptor: int, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(descriptor, data):]
        except BrokenPipeError:
            pass  # The reader has seen enough; the guest must not block on that.


class Captured(Output):
    """Keeps the stdout of each guest's last boot apart, and all output together, which `log` gets as it comes."""

    def __init__(self, log: Sink = lambda _: None) -> None:
        self._log = log
        self._stdout: dict[str, bytearray] = {}
        self._all = bytearray()

    def stdout(self, role: str, boot: int) -> Sink:
        own = self._stdout[role] = bytearray()
        keep = self.stderr(role, boot)

        def sink(data: bytes) -> None:
            own.extend(data)
            keep(data)
        return sink

    def stderr(self, role: str, boot: int) -> Sink:
        def sink(data: bytes) -> None:
            marked = b"b| " + data if role == "b" else data
            self._all.extend(marked)
            self._log(marked)
        return sink

    def text(self, role: str) -> str:
        return self._stdout.get(role, bytearray()).decode(errors="replace")

    def everything(self) -> str:
        return self._all.decode(errors="replace")


@dataclass
class Outcome:
    # The first status that is not 0, in the order of the guests.
    status: int = 0
    # One line for each thing that went wrong beside the command, and the console lines that show it.
    problems: list[str] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)

    @property
    def succeeded(self) -> bool:
        return not self.status and not self.problems

    def explanation(self) -> str:
        return "".join(f"{line}\n" for line in [*self.evidence, *(f"lab: {problem}" for problem in self.problems)])


class Session:
    def __init__(self, settings: Settings, command: str | None, output: Output, extra: Mapping[str, str],
                 workshop: Workshop) -> None:
        self._settings = settings
        self._command = command
        self._output = output
        self._extra = extra
        self._workshop = workshop
        self._every_boot: list[Guest] = []
        self._guests: dict[str, Guest] = {}
        self._relay: Relay | None = None
        self._rebooting = False

    def run(self) -> Outcome:
        with ExitStack() as self._cleanup:
            self._prepare()
            outcome = Outcome()
            try:
                self._drive()
            except Trouble as trouble:
                outcome.problems.append(str(trouble))
            for guest in self._guests.values():
                guest.cut_power()
            self._judge(outcome)
            return outcome

    def _prepare(self) -> None:
        settings, workshop = self._settings, self._workshop
        self._directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rds-lab-")))
        for name in ("modules", "share"):
            (self._directory / name).mkdir()
        self._share = settings.share or self._directory / "share"
        self._reboot_request = self._share / "reboot-b"
        if settings.module != "c" and not workshop.kernel.has_ours:
            workshop.modules(settings.build, copy_to=self._directory / "modules")
        if settings.slow_rxe:
            workshop.slow_rxe(copy_to=self._directory / "modules")
        if settings.adapter != "none":
            workshop.adapters(copy_to=self._directory / "modules")
        workshop.programs()
        for module in {settings.module_of(role) for role in settings.roles}:
            install = ["scripts/install-guest-modules.sh", f"/lab/run/{module}", module, "/lab/run/modules"]
            short_step("listing the guests' modules", workshop.command(install, run=self._directory))
        if settings.relay:
            self._relay = Relay(self._directory, self._share, settings.seed)
            self._cleanup.callback(self._relay.close)

    def _boot(self, role: str, boot: int) -> None:
        guest = self._guests[role] = Guest(self._settings, role, boot, self._directory)
        self._every_boot.append(guest)
        self._cleanup.callback(guest.cut_power)
        command, extra = self._command, dict(self._extra)
        if command is None and role == "a":
            extra |= terminal.environment(role)
        elif command is None:
            command = "true"
        guest.start(self._workshop, self._share, command, extra,
                    self._output.stdout(role, boot), self._output.stderr(role, boot))

    def _wait(self, done: Callable[[Guest], bool], limit_s: float, attend: Callable[[], None]) -> list[str]:
        """Returns the guests that were not done in time."""
        deadline = time.monotonic() + limit_s
        while True:
            attend()
            late = [role for role, guest in self._guests.items() if not done(guest)]
            if not late or time.monotonic() > deadline:
                return late
            if interrupted.wait(POLL_S):
                raise KeyboardInterrupt

    def _check_running(self) -> None:
        for role, guest in self._guests.items():
            if not guest.running:
                raise Trouble(f"guest {role} stopped {'during the run' if guest.ready else 'before it was ready'}")

    def _attend(self) -> None:
        self._check_running()
        if self._relay:
            self._relay.poll()
        if self._settings.guests == 1:
            return
        b = self._guests["b"]
        if self._rebooting and b.ready:
            self._rebooting = False
            b.tell("go")
            self._reboot_request.unlink(missing_ok=True)
        elif not self._rebooting and self._reboot_request.exists():
            self._rebooting = True
            b.cut_power()
            self._boot("b", b.boot + 1)

    def _tell_all(self, order: str) -> None:
        for guest in self._guests.values():
            guest.tell(order)

    def _drive(self) -> None:
        settings = self._settings
        for role in settings.roles:
            self._boot(role, 1)
        if late := self._wait(lambda guest: guest.ready, BOOT_LIMIT_S[settings.kernel], self._check_running):
            raise Trouble(f"guest {late[0]} was not ready after {BOOT_LIMIT_S[settings.kernel]} s")
        self._tell_all("go")

        if shell := self._guests["a"].terminal:
            def shell_alive() -> bool:
                self._attend()
                return self._guests["a"].status is None
            terminal.attach(shell, shell_alive)
        if late := self._wait(lambda guest: guest.status is not None, settings.timeout_s, self._attend):
            self._tell_all("dump")
            self._wait(lambda guest: not guest.running, DUMP_LIMIT_S, lambda: None)
            raise Trouble(f"timed out: the command in guest {' and '.join(late)} "
                          f"had not ended after TIMEOUT={settings.timeout_s} s")

        self._tell_all("off")
        if late := self._wait(lambda guest: not guest.running, POWER_OFF_LIMIT_S[settings.kernel], lambda: None):
            raise Trouble(f"guest {late[0]} hung after the command had ended")

    def _judge(self, outcome: Outcome) -> None:
        troubled = bool(outcome.problems)
        outcome.status = next((guest.status for guest in self._guests.values() if guest.status), 0)
        for guest in self._every_boot:
            log = guest.console()
            found = console.reports(log)
            if found and EXCUSED.exists():
                excuses = console.parse_excuses(self._workshop.root.load_yaml(EXCUSED))
                found = console.unexcused(found, excuses, self._settings.module_of(guest.role))
            shown = [line for report in found[:SHOWN_REPORTS] for line in report.lines]
            if found:
                outcome.problems.append(f"the kernel of guest {guest.role} reported: {found[0].summary()}")
            elif troubled:
                shown = log.splitlines()[-SHOWN_LINES:]
            outcome.evidence += [f"console {guest.role}: {line}" for line in shown]


def run(settings: Settings, command: str | None, output: Output | None = None,
        extra: Mapping[str, str] | None = None, workshop: Workshop | None = None) -> Outcome:
    """With no command, guest a gives the user a shell. `extra` is added to the guests' environment."""
    return Session(settings, command, output or Output(), extra or {}, workshop or Workshop.open(settings.kernel)).run()

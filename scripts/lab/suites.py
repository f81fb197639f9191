# SPDX-License-Identifier: GPL-2.0
"""The three kinds of suite that `make test` runs: cargo's, the lab's own, and a boot of the plan."""

import functools
import os
import re
import shlex
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from . import kernel, ktap, session, settings, toolchain
from .build import Workshop
from .guest import Sink
from .ktap import Result, Verdict
from .report import LabError
from .settings import Settings
from .toolchain import PROJECT

HOST_LIMIT_S = 1500
CARGO_RESULT = re.compile(r"test (.+) \.\.\. (ok|FAILED|ignored)\b,? ?(.*)")
CARGO_VERDICTS = {"ok": Verdict.PASSED, "FAILED": Verdict.FAILED, "ignored": Verdict.SKIPPED}
KSFT_SKIP = 4
# A selftest prints this and its time before its result.
DURATION = "# took "


@dataclass(frozen=True)
class Progress:
    """Where a suite's output and results go, as they come."""

    log: Sink
    result: Callable[[Result], None]


@dataclass
class Record:
    results: list[Result]
    problems: list[str]


class Suite(ABC):
    name: str
    # A rough duration, so that the longest can start first.
    seconds: float = 60
    # The kernel that it needs.
    kernel = settings.default_kernel()
    # Under emulation it takes so long that it runs only when it is asked for.
    slow = False

    @abstractmethod
    def tests(self) -> list[str]:
        ...

    def tests_or_skips(self) -> list[str]:
        """With those that it would report as skipped."""
        return self.tests()

    @abstractmethod
    def run(self, only: Sequence[str], progress: Progress) -> Record:
        """Runs the named tests, or with no names all of them."""


@functools.cache
def kernel_source() -> Path:
    """The tests import kselftest's Python library from it."""
    return kernel.source(toolchain.root()).path


def host_environment() -> dict[str, str]:
    """What was given to `make test` must not change the guests that a test asks for."""
    kept = {name: value for name, value in os.environ.items() if name not in (*settings.NAMES, "CMD")}
    return kept | {"PYTHONDONTWRITEBYTECODE": "1", "KSRC": str(kernel_source())}


def listing(argv: Sequence[str], what: str, **variables: str) -> list[str]:
    done = subprocess.run(argv, cwd=PROJECT, env=host_environment() | variables, stdin=subprocess.DEVNULL,
                          stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise LabError(f"cannot list the tests of {what}")
    return done.stdout.splitlines()


def on_host(argv: Sequence[str], parse: Callable[[str], Result | None], progress: Progress) -> tuple[Record, str]:
    """Returns the output too."""
    record, output = Record([], []), ""
    limited = ["setpriv", "--pdeathsig", "TERM", "timeout", "--foreground", "--kill-after=10", str(HOST_LIMIT_S), *argv]
    with subprocess.Popen(limited, cwd=PROJECT, env=host_environment(), stdin=subprocess.DEVNULL, text=True,
                          stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as process:
        for line in process.stdout or ():
            output += line
            progress.log(line.encode())
            if found := parse(line):
                record.results.append(found)
                progress.result(found)
    record.problems += status_problems(process.returncode, record.results)
    return record, output


def ktap_on_host(argv: Sequence[str], progress: Progress) -> Record:
    record, output = on_host(argv, ktap.result, progress)
    record.problems += ktap.parse(output)[1]
    return record


def status_problems(status: int, results: Sequence[Result]) -> list[str]:
    verdicts = {result.verdict for result in results}
    explained = Verdict.FAILED in verdicts or (status == KSFT_SKIP and verdicts == {Verdict.SKIPPED})
    return [f"the exit status was {status}"] if status and not explained else []


def only_flags(names: Sequence[str]) -> list[str]:
    return [word for name in names for word in ("--only", name)]


class Cargo(Suite):
    name = "cargo"
    COMMAND = ("cargo", "test", "--locked", "--workspace", "--no-fail-fast", "--")

    def tests(self) -> list[str]:
        lines = listing(Workshop.open(self.kernel).command([*self.COMMAND, "--list"]), self.name)
        return [line.removesuffix(": test") for line in lines if line.endswith(": test")]

    def run(self, only: Sequence[str], progress: Progress) -> Record:
        def parse(line: str) -> Result | None:
            match = CARGO_RESULT.fullmatch(line.rstrip())
            return Result(match[1], CARGO_VERDICTS[match[2]], match[3]) if match else None

        argv = [*self.COMMAND, *(["--exact", *only] if only else [])]
        record, _ = on_host(Workshop.open(self.kernel).command(argv), parse, progress)
        if not record.results:
            record.problems.append("no test ran")
        return record


class Script(Suite):
    """One file of scripts/tests."""

    def __init__(self, path: Path) -> None:
        self.name = f"lab-{path.stem.removeprefix('test_')}"
        self._argv = [sys.executable, str(path.with_name("run.py")), path.stem]

    def tests(self) -> list[str]:
        return listing([*self._argv, "--list"], self.name)

    def run(self, only: Sequence[str], progress: Progress) -> Record:
        return ktap_on_host([*self._argv, *only_flags(only)], progress)


class Watched(session.Captured):
    def __init__(self, progress: Progress) -> None:
        super().__init__(progress.log)
        self._progress = progress

    def stdout(self, role: str, boot: int) -> Sink:
        keep = super().stdout(role, boot)
        unfinished = bytearray()
        duration = ""

        def sink(data: bytes) -> None:
            nonlocal duration
            keep(data)
            *lines, unfinished[:] = (unfinished + data).split(b"\n")
            for line in lines if role == "a" else ():
                text = line.decode(errors="replace")
                if text.startswith(DURATION):
                    duration = text.removeprefix(DURATION)
                elif found := ktap.result(text):
                    self._progress.result(replace(found, remark=found.remark or duration))
                    duration = ""
        return sink


class Boot(Suite):
    """One entry of selftests/plan.yaml."""

    def __init__(self, entry: Any) -> None:
        if not (isinstance(entry, dict) and entry.get("name") and entry.get("command")):
            raise LabError(f"a boot of the plan needs a `name` and a `command`: {entry}")
        self.name = str(entry["name"])
        self.seconds = entry.get("seconds", self.seconds)
        self.slow = entry.get("slow", self.slow)
        self._command = entry["command"].strip()
        self._variables = {name: str(value) for name, value in entry.get("variables", {}).items()}
        self._settings = Settings.parse(self._variables)
        self.kernel = self._settings.kernel

    def tests(self) -> list[str]:
        return self._listing("--list")

    def tests_or_skips(self) -> list[str]:
        return self._listing("--list-all")

    def _listing(self, option: str) -> list[str]:
        given = self._settings
        defaults = {"GUESTS": str(given.guests), "MODULE": given.module, "LINK": given.link, "KERNEL": given.kernel,
                    "BUILD": given.build, "ADAPTER": given.adapter}
        return listing(["bash", "-c", f"{self._command} {option}"], self.name, **(defaults | self._variables))

    def run(self, only: Sequence[str], progress: Progress) -> Record:
        output = Watched(progress)
        extra = {name: value for name, value in self._variables.items() if name not in settings.NAMES}
        outcome = session.run(self._settings, f"{self._command} {shlex.join(only_flags(only))}", output, extra)
        results, problems = ktap.parse(output.text("a"))
        problems += outcome.problems + status_problems(outcome.status, results)
        progress.log(outcome.explanation().encode())
        return Record(results, problems)

# SPDX-License-Identifier: GPL-2.0
"""What the lab tells its user: progress of long steps, and one-line errors."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

PROGRESS_INTERVAL_S = 30
QUIET_S = 5


class LabError(Exception):
    """A failure that one line explains."""


def say(text: str) -> None:
    print(f"lab: {text}", file=sys.stderr, flush=True)


def tail(log: Path, lines: int = 30) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-lines:])


def last_line(output: str) -> str:
    return " ".join(output.strip().rpartition("\n")[2].split())


def long_step(what: str, argv: Sequence[str], log: Path, progress: Callable[[str], str]) -> None:
    """Runs argv with its output in log. `progress` turns the output so far into how far it is."""
    say(what)
    started = time.monotonic()
    with log.open("wb") as sink, subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=sink, stderr=subprocess.STDOUT) as process:
        while True:
            try:
                process.wait(PROGRESS_INTERVAL_S)
                break
            except subprocess.TimeoutExpired:
                minutes, seconds = divmod(int(time.monotonic() - started), 60)
                say(f"  {minutes}:{seconds:02} {progress(log.read_text(errors='replace'))}")
    if process.returncode:
        print(tail(log), file=sys.stderr)
        raise LabError(f"failed while {what}; the whole output is in {log}")


def short_step(what: str, argv: Sequence[str]) -> None:
    """Runs an incremental build, which is announced only once it turns out to have work to do."""
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=sys.stderr) as process:
        waited = 0
        while True:
            interval = PROGRESS_INTERVAL_S if waited else QUIET_S
            try:
                process.wait(interval)
                break
            except subprocess.TimeoutExpired:
                waited += interval
                say(what if waited == QUIET_S else f"  {waited // 60}:{waited % 60:02} still {what}")
    if process.returncode:
        raise LabError(f"failed while {what}")

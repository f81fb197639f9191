# SPDX-License-Identifier: GPL-2.0
"""Finds the kernel's reports of trouble in a guest's console log."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .report import LabError

TITLE = re.compile("|".join([
    r"\bWARNING:", r"\bBUG:", r"kernel BUG at", r"\bOops\b", r"\bUBSAN:", r"Kernel panic", r"rust_kernel: panicked",
    r"general protection fault", r"INFO: task .* blocked", r"INFO: .*detected (expedited )?stall",
    r"INFO: trying to register non-static key", r"unreferenced object 0x", r"^BUG \S+ \(.*\):",
    r"refcount_t: ", r"list_(add|del) corruption", r"Out of memory: Killed", r"page allocation failure",
    r"unregister_netdevice: waiting for", r"CFI failure",
]))
TIME_STAMP = re.compile(r"^\[ *\d+\.\d+\] ?")
# A function of the stack, or the one that faulted. The unwinder marks its guesses with a question mark.
FRAME = re.compile(r"(?: +|RIP: \w+:)([\w.]+)\+0x")
SUMMED_UP_FRAMES = 4
END = "---[ end "
LONGEST_REPORT = 250


@dataclass(frozen=True)
class Report:
    title: str
    lines: list[str]

    def summary(self) -> str:
        """One line, for where the end of a long output is all that is kept."""
        frames = [match[1] for line in self.lines if (match := FRAME.match(TIME_STAMP.sub("", line)))]
        return f"{self.title}, in {' < '.join(frames[:SUMMED_UP_FRAMES])}" if frames else self.title


@dataclass(frozen=True)
class Excuse:
    title: re.Pattern[str]
    body: list[re.Pattern[str]]
    module: str | None

    def covers(self, report: Report, module: str) -> bool:
        text = "\n".join(report.lines)
        return (self.module in (None, module) and self.title.search(report.title) is not None
                and all(pattern.search(text) for pattern in self.body))


def parse_excuses(entries: Any) -> list[Excuse]:
    excuses = []
    for entry in entries or []:
        if not (isinstance(entry, dict) and entry.get("reason") and entry.get("match")
                and isinstance(entry["match"], list)):
            raise LabError(f"an excused report needs a `reason` and a list to `match`: {entry}")
        try:
            title, *body = (re.compile(pattern) for pattern in entry["match"])
        except re.error as error:
            raise LabError(f"the excused report {entry['match']} has a bad regular expression: {error}") from None
        excuses.append(Excuse(title, body, entry.get("module")))
    return excuses


def reports(log: str) -> list[Report]:
    found: list[Report] = []
    current: Report | None = None
    for line in log.splitlines():
        text = TIME_STAMP.sub("", line)
        if TITLE.search(text):
            current = Report(text, [])
            found.append(current)
        if current:
            current.lines.append(line)
            if END in text or len(current.lines) == LONGEST_REPORT:
                current = None
    return found


def unexcused(found: Sequence[Report], excuses: Sequence[Excuse], module: str) -> list[Report]:
    return [report for report in found if not any(excuse.covers(report, module) for excuse in excuses)]

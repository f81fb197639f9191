# SPDX-License-Identifier: GPL-2.0
"""Reads test results from KTAP. Indented lines belong to subtests, which their parent sums up."""

import re
from dataclasses import dataclass
from enum import Enum

PLAN = re.compile(r"1\.\.(\d+)\s*(#.*)?")
# kselftest's library puts the name of the script, run.py, before each test's.
RESULT = re.compile(r"(ok|not ok) (\d+)(?: -)? *(?:run\.)?([^#]*)(?:# *(.*))?")


class Verdict(Enum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Result:
    name: str
    verdict: Verdict
    remark: str = ""


def result(line: str) -> Result | None:
    if not (match := RESULT.fullmatch(line.rstrip())):
        return None
    word, number, name, remark = match.groups("")
    if word == "not ok":
        verdict = Verdict.FAILED
    else:
        verdict = Verdict.SKIPPED if remark.upper().startswith("SKIP") else Verdict.PASSED
    return Result(name.strip() or number, verdict, remark)


def diagnostics(text: str, failure: Result) -> list[str]:
    """The lines between a result and the one before it."""
    lines: list[str] = []
    for line in text.splitlines():
        if (found := result(line)) == failure:
            return lines
        lines = [] if found else [*lines, line]
    return []


def parse(text: str) -> tuple[list[Result], list[str]]:
    """Returns the results, and what is wrong with the output as a whole."""
    lines = text.splitlines()
    results = [found for line in lines if (found := result(line))]
    plans = [int(match[1]) for line in lines if (match := PLAN.fullmatch(line))]
    problems = [line for line in lines if line.startswith("Bail out!")]
    if not plans:
        problems.append("there is no plan line")
    elif sum(plans) != len(results):
        problems.append(f"{sum(plans)} results were planned and {len(results)} came")
    elif not results:
        problems.append("no test ran")
    return results, problems

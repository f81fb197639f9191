#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Runs the KUnit tests of the kernel crates in a guest with BUILD=kunit KERNEL=debug, and prints KTAP.

The list of tests is read from the source, so one that the build has left out fails, and so does one that is skipped.
"""

import argparse
import fnmatch
import re
import subprocess
import sys
from pathlib import Path

RUST = Path(__file__).resolve().parent.parent / "rust"
DEBUGFS = Path("/sys/kernel/debug/kunit")
MODULES = ("rdma_ulp", "rds_rdma", "sdp")
GATE = "#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]"
SUITE = re.compile(r"^#\[(?:\w+::)*kunit_tests\((\w+)\)\]\n(.*?)^}", re.MULTILINE | re.DOTALL)
CASE = re.compile(r"#\[test\]\s+(?:#\[.*\]\s+)*fn (\w+)")
RESULT = re.compile(r"\s+(ok|not ok) \d+ (\w+)( # SKIP.*)?")


def declared() -> dict[str, list[str]]:
    """The cases of each suite in the source."""
    suites: dict[str, list[str]] = {}
    for path in sorted(RUST.rglob("*.rs")):
        text = path.read_text()
        for match in SUITE.finditer(text):
            name, cases = match[1], CASE.findall(match[2])
            if GATE not in text[:match.start()].rpartition("\n\n")[2]:
                sys.exit(f"{path}: {name} lacks {GATE}, and would be in production builds")
            if name in suites or not cases:
                sys.exit(f"{path}: the suite {name} is empty, or its name is taken")
            suites[name] = cases
    return suites


def run_suite(name: str) -> dict[str, tuple[bool, list[str]]]:
    """For each case that ran, whether it passed and what it logged."""
    if not (DEBUGFS / name).is_dir():
        return {}
    (DEBUGFS / name / "run").write_text("1")
    results = {}
    log: list[str] = []
    for line in (DEBUGFS / name / "results").read_text().splitlines():
        log.append(line.strip())
        if match := RESULT.fullmatch(line):
            results[match[2]] = (match[1] == "ok" and not match[3], log)
            log = []
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="suites, or globs of SUITE.CASE")
    parser.add_argument("--only", action="append", default=[], help="of those, only this SUITE.CASE")
    parser.add_argument("--list", "--list-all", action="store_true")
    options = parser.parse_args()

    def is_wanted(suite: str, case: str) -> bool:
        name = f"{suite}.{case}"
        matches = any(pattern == suite or fnmatch.fnmatchcase(name, pattern) for pattern in options.patterns)
        return matches and (not options.only or name in options.only)

    tests = [(suite, case) for suite, cases in declared().items() for case in cases if is_wanted(suite, case)]
    if not tests:
        sys.exit("no KUnit test is selected")
    if options.list:
        print("\n".join(f"{suite}.{case}" for suite, case in tests))
        return 0

    subprocess.run(["modprobe", "-a", *MODULES], check=True)
    print(f"KTAP version 1\n1..{len(tests)}", flush=True)
    results: dict[str, dict[str, tuple[bool, list[str]]]] = {}
    failures = 0
    for number, (suite, case) in enumerate(tests, 1):
        if suite not in results:
            results[suite] = run_suite(suite)
        passed, log = results[suite].get(case, (False, ["no loaded module has this test: is BUILD=kunit set?"]))
        if not passed:
            failures += 1
            print("\n".join(f"# {line}" for line in log))
        print(f"{'ok' if passed else 'not ok'} {number} {suite}.{case}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

# SPDX-License-Identifier: GPL-2.0
"""Runs one file of these unittest cases, and prints TAP. KSRC must name a kernel's source."""

import argparse
import functools
import importlib
import sys
import unittest
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(PROJECT / "scripts"), str(PROJECT / "selftests")]

from lib.ksft import KsftFailEx, KsftSkipEx, ksft_exit, ksft_pr, run_cases  # noqa: E402


def run_one(case):
    result = case.run(unittest.TestResult())
    for part, trace in result.errors + result.failures:
        ksft_pr(part, trace.rstrip(), sep="\n")
    if not result.wasSuccessful():
        raise KsftFailEx(case.id())
    if result.skipped:
        raise KsftSkipEx(result.skipped[0][1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--only", action="append")
    arguments = parser.parse_args()
    groups = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(arguments.module))
    prefix = f"lab.{arguments.module.removeprefix('test_')}."
    cases = {prefix + case.id().rpartition(".test_")[2]: case for group in groups for case in group}
    names = [name for name in cases if not arguments.only or name in arguments.only]
    if arguments.list:
        print(*names, sep="\n")
        return
    run_cases([(name, functools.partial(run_one, cases[name])) for name in names])
    ksft_exit()


main()

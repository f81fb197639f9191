# SPDX-License-Identifier: GPL-2.0
"""Runs one file of these unittest cases, and prints KTAP."""

import argparse
import importlib
import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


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
        return 0
    print(f"KTAP version 1\n1..{len(names)}")
    failed = False
    for number, name in enumerate(names, 1):
        result = cases[name].run(unittest.TestResult())
        for case, trace in result.errors + result.failures:
            print("".join(f"# {line}\n" for line in [str(case), *trace.splitlines()]), end="")
        skip = f" # SKIP {result.skipped[0][1]}" if result.skipped else ""
        print(f"{'ok' if result.wasSuccessful() else 'not ok'} {number} {name}{skip}", flush=True)
        failed |= not result.wasSuccessful()
    return int(failed)


sys.exit(main())

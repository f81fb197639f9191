# SPDX-License-Identifier: GPL-2.0
"""Calls make as a user would."""

import subprocess
import tempfile
import unittest
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]


class MakeCase(unittest.TestCase):
    maxDiff = None

    def make(self, *targets, succeeds=True, typed="", **variables):
        argv = ["make", "--no-print-directory", *targets, *(f"{name}={value}" for name, value in variables.items())]
        done = subprocess.run(argv, cwd=PROJECT, input=typed, capture_output=True, text=True, timeout=1200)
        self.assertEqual(done.returncode == 0, succeeds, f"\n{done.stdout}{done.stderr}")
        return done

    def refusal(self, *targets, **variables):
        """Returns the one line, beside make's own, with which the command fails."""
        lines = self.make(*targets, succeeds=False, **variables).stderr.splitlines()
        self.assertEqual(len(lines), 2, lines)
        return lines[0]

    def directory(self, **where):
        return Path(self.enterContext(tempfile.TemporaryDirectory(**where)))

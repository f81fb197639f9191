# SPDX-License-Identifier: GPL-2.0
"""The suite that checks that misuse of the safe layer does not compile."""

import sys
from collections.abc import Sequence

from .build import Workshop, inside
from .suites import Progress, Record, Suite, ktap_on_host, listing, only_flags

RUNNER = "selftests/misuse/run.py"


class Misuse(Suite):
    name = "misuse"
    seconds = 10

    def tests(self) -> list[str]:
        return listing([sys.executable, RUNNER, "--list"], self.name)

    def run(self, only: Sequence[str], progress: Progress) -> Record:
        workshop = Workshop.open(self.kernel)
        argv = [RUNNER, "--kernel=/lab/kernel", f"--modules={inside(workshop.modules('production'))}"]
        return ktap_on_host(workshop.command([*argv, *only_flags(only)]), progress)

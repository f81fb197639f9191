# SPDX-License-Identifier: GPL-2.0
"""Runs rows of one stage on one module."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import session
from ..report import say
from ..settings import Settings, Variables
from .rows import SOCKETS, Row, Stage

TIMEOUT_S = 1800
# What `rdsctl --json bench run` or memory.py printed.
Measurement = dict[str, Any]


@dataclass(frozen=True)
class Findings:
    measurements: dict[str, Measurement]
    succeeded: bool


def settings_of(stage: Stage, module: str, variables: Variables) -> Settings:
    clock = {"GUESTS": "2", "ICOUNT": "0"} if stage.wall_clock else {"GUESTS": "1", "ICOUNT": "1", "CPUS": "1"}
    # Debian's kernel has no SMC, one of SDP's rivals.
    defaults = {"TIMEOUT": str(TIMEOUT_S), "KERNEL": "fast"}
    return Settings.parse({**defaults, **variables, **dict(stage.variables), **clock, "MODULE": module})


def measure(rows: Sequence[Row], module: str, variables: Variables, wrapper: str = "", then: str = "true") -> Findings:
    stage = rows[0].stage
    say(f"{module if stage.transport == 'rdma' else stage.transport}: {' '.join(row.name for row in rows)}")
    extra = {"BENCH_ROWS": "\n".join(f"{row.name} {row.flags}" for row in rows), "BENCH_WRAPPER": wrapper,
             "BENCH_TRANSPORT": stage.transport, "BENCH_EXTENSIONS": str(int(stage.extensions))}
    script = "sockets" if stage == SOCKETS else "rows"
    output = session.Captured()
    outcome = session.run(settings_of(stage, module, variables), f"selftests/bench/{script}.sh && {then}", output,
                          extra)
    if not outcome.succeeded:
        print(output.everything() + outcome.explanation(), end="", file=sys.stderr)
    lines = (line.partition(" ") for line in output.text("a").splitlines())
    return Findings({name: json.loads(text) for name, _, text in lines if text.endswith("}")}, outcome.succeeded)

# SPDX-License-Identifier: GPL-2.0
"""Runs rows of one stage on one module."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import session
from ..build import BUILD, Workshop, inside
from ..report import LabError, say
from ..settings import Settings, Variables
from . import samples
from .rows import MAIN, SOCKETS, Row, Stage

TIMEOUT_S = 3600
# What `rdsctl --json bench run` or memory.py printed. A row that was sampled also has `host`, `transport` and `device`,
# and one whose events were counted has `events`. All are for one message.
Measurement = dict[str, Any]


@dataclass(frozen=True)
class Findings:
    measurements: dict[str, Measurement]
    # The instructions for each message of each call chain, by row.
    profiles: dict[str, dict[samples.Sample, float]]
    succeeded: bool


def settings_of(stage: Stage, module: str, variables: Variables) -> Settings:
    clock = {"GUESTS": "2", "ICOUNT": "0"} if stage.wall_clock else {"GUESTS": "1", "ICOUNT": "1", "CPUS": "1"}
    defaults = {"TIMEOUT": str(TIMEOUT_S), "ADAPTER": "generic"}
    if stage == SOCKETS:
        # Debian's kernel has no SMC, one of SDP's rivals.
        defaults["KERNEL"] = "fast"
    return Settings.parse({**defaults, **variables, **dict(stage.variables), **clock, "MODULE": module})


def tool(workshop: Workshop, *argv: str, given: str = "") -> str:
    done = subprocess.run(workshop.command(argv), input=given, capture_output=True, text=True)
    if done.returncode:
        raise LabError(f"{argv[0]} failed: {done.stderr.strip()}")
    return done.stdout


def runs_of(row: Row, settings: Settings) -> list[str]:
    """Each way of observing a row disturbs the others, so it has a run of its own. See observe.sh."""
    has_probes = settings.kernel == "stock" and settings.adapter != "none" and settings.link == "rxe"
    wanted = {"": True, "@samples": row.is_sampled, "@events": row in MAIN and has_probes}
    return [row.name + suffix for suffix, is_wanted in wanted.items() if is_wanted]


def events(counts: str, run: Measurement) -> dict[str, float]:
    messages = run["messages"] + run["warm_up_messages"]
    lines = (json.loads(line) for line in counts.splitlines() if line.startswith("{"))
    return {line["event"].partition(":")[2]: float(line["counter-value"]) / messages for line in lines}


def read(rows: Sequence[Row], runs: dict[str, Measurement], share: Path, workshop: Workshop) -> Findings:
    """Adds to each row's own run what its other runs have observed."""
    found = Findings({}, {}, True)
    symbols = samples.Symbols((share / "kallsyms").read_text())
    for row in (row for row in rows if row.name in runs):
        measurement = runs[row.name]
        if row.is_sampled:
            if not (run := runs.get(f"{row.name}@samples")):
                continue
            script = tool(workshop, "perf", "script", "--force", "--fields", "comm,time,ip", "--input",
                          inside(share / f"{row.name}@samples"))
            taken = samples.parse(script, symbols, run["started"], run["seconds"])
            found.profiles[row.name] = samples.weigh(taken, measurement["ns_per_message"], run["ns_per_message"])
            measurement |= samples.shares(found.profiles[row.name], row.is_tcp)
        if run := runs.get(f"{row.name}@events"):
            measurement["events"] = events((share / f"{row.name}@events").read_text(), run)
        found.measurements[row.name] = measurement
    return found


def measure(rows: Sequence[Row], module: str, variables: Variables) -> Findings:
    stage = rows[0].stage
    say(f"{module if stage.transport == 'rdma' else stage.transport}: {' '.join(row.name for row in rows)}")
    BUILD.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="samples-", dir=BUILD) as share:
        settings = settings_of(stage, module, {**variables, "SHARE": share})
        extra = {"BENCH_ROWS": "\n".join(f"{name} {row.flags}" for row in rows for name in runs_of(row, settings)),
                 "BENCH_TRANSPORT": stage.transport, "BENCH_EXTENSIONS": str(int(stage.extensions))}
        script = "sockets" if stage == SOCKETS else "rows"
        command = f'selftests/bench/{script}.sh; status=$?; cat /proc/kallsyms >"$SHARE/kallsyms"; exit $status'
        output = session.Captured()
        outcome = session.run(settings, command, output, extra)
        if not outcome.succeeded:
            print(output.everything() + outcome.explanation(), end="", file=sys.stderr)
        if not Path(share, "kallsyms").exists():
            return Findings({}, {}, False)
        lines = (line.partition(" ") for line in output.text("a").splitlines())
        runs = {name: json.loads(text) for name, _, text in lines if text.endswith("}")}
        found = read(rows, runs, Path(share), Workshop.open(settings.kernel))
    return Findings(found.measurements, found.profiles, outcome.succeeded)

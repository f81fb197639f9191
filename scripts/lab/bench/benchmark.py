# SPDX-License-Identifier: GPL-2.0
"""`make bench`: plans the boots, runs them, and writes what they found."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass

from .. import machine, parallel
from ..build import BUILD, Workshop
from ..report import LabError, say
from ..settings import Variables, choice, number, patterns
from . import chart, rows, tables
from .measure import Findings, measure, settings_of
from .results import Entry
from .rows import Row, Stage

OUTPUT = BUILD / "bench"


@dataclass(frozen=True)
class Source:
    """Where one column of one row comes from."""

    module: str
    row: Row


def sources(row: Row, modules: Sequence[str], variables: Variables) -> dict[str, Source]:
    stage = row.stage
    if stage == rows.SOCKETS:
        # SMC-R refuses iWARP.
        refused = row.name.startswith("socket/smc/") and settings_of(stage, "rust", variables).link == "siw"
        return {"reference": Source("rust", row)} if "rust" in modules and not refused else {}
    if stage.transport != "rdma":
        if stage.transport != "verbs":
            return {"reference": Source(modules[0], row)}
        # The sample needs our layer, and a device that retries when the receiver has no buffer.
        runs = "rust" in modules and settings_of(stage, "rust", variables).link != "siw"
        return {"reference": Source("rust", row)} if runs else {}
    found = {}
    if "c" in modules and row != rows.SCALE and settings_of(stage, "c", variables).link != "siw":
        # The C module has no extensions to turn off, so one measurement serves both rows.
        found["c"] = Source("c", row if stage.extensions else rows.select([row.name.rpartition("/")[2]], "ROWS")[0])
    if "rust" in modules:
        found["rust"] = Source("rust", row)
    return found


def boots(wanted: Sequence[Source]) -> list[tuple[str, list[Row]]]:
    """The C module is never unloaded, as that can crash it: each module gets guests of its own."""
    groups: dict[tuple[str, Stage], dict[str, Row]] = {}
    for source in wanted:
        groups.setdefault((source.module, source.row.stage), {})[source.row.name] = source.row
    return [(module, list(members.values())) for (module, _), members in groups.items()]


def run(variables: Variables) -> int:
    selected = rows.select(patterns(variables, "ROWS"), "ROWS")
    if variables.get("LIST") == "1":
        print("\n".join(f"{row.name:32}{row.flags}".rstrip() for row in selected))
        return 0
    modules = [choice(variables, "MODULE", "rust", "c")] if variables.get("MODULE") else ["c", "rust"]
    repeats, at_once = number(variables, "REPEATS", 3, 1, 100), parallel.jobs(variables)
    plan = {row: columns for row in selected if (columns := sources(row, modules, variables))}
    if not plan:
        raise LabError("none of these rows can run with this MODULE and LINK")
    base = settings_of(Stage(), modules[0], variables)
    workshop = Workshop.open(base.kernel)
    if "rust" in modules:
        workshop.modules(base.build)

    every_boot = boots([source for columns in plan.values() for source in columns.values()])
    counted = [boot for boot in every_boot if not boot[1][0].stage.wall_clock]
    timed = [boot for boot in every_boot if boot not in counted] * repeats
    findings: list[tuple[str, Findings]] = []
    # Counts do not depend on what else the host does. Times do, so those boots take turns.
    for group, width in ((counted, at_once), (timed, 1)):
        tasks = [functools.partial(measure, members, module, variables) for module, members in group]
        findings += zip((module for module, _ in group), parallel.run_all(tasks, width))

    entries = [Entry(row, {column: [found.measurements[source.row.name] for module, found in findings
                                    if module == source.module and source.row.name in found.measurements]
                           for column, source in columns.items()}) for row, columns in plan.items()]
    conditions = {"kernel": workshop.kernel.release, "adapter": base.adapter, "link": base.link,
                  "mtu": base.mtu, "build": base.build,
                  "wall_clock_on": "kvm" if machine.kvm_works() else "emulation"}
    text = tables.render(entries)
    print(text, end="", flush=True)
    OUTPUT.mkdir(parents=True, exist_ok=True)
    (OUTPUT / "bench.md").write_text(text)
    (OUTPUT / "bench.svg").write_text(chart.render(entries))
    (OUTPUT / "bench.json").write_text(json.dumps({**conditions, "rows": [it.as_json() for it in entries]}, indent=1))
    say(f"wrote bench.json, bench.md and bench.svg in {OUTPUT}")
    if not all(found.succeeded for _, found in findings):
        raise LabError("some runs failed; their output is above")
    return 0

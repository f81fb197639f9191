# SPDX-License-Identifier: GPL-2.0
"""`make profile`: where the instructions of a row go."""

from collections import defaultdict
from collections.abc import Mapping

from ..build import Workshop
from ..report import LabError
from ..settings import Variables, choice, number, patterns
from . import rows
from .measure import measure, settings_of, tool
from .samples import Owner, Sample, Symbol
from .tables import table

LONGEST_NAME = 130


def by_call(profile: Mapping[Sample, float], owner: Owner, is_tcp: bool) -> dict[Symbol, float]:
    """What a module calls in the kernel counts whole, under the function that it calls."""
    found: dict[Symbol, float] = defaultdict(float)
    for sample, weight in profile.items():
        whose, depth = sample.owner(is_tcp)
        if whose == owner:
            found[sample.chain[max(depth - 1, 0) if depth < len(sample.chain) else 0]] += weight
    return found


def run(variables: Variables) -> int:
    selected = rows.select(patterns(variables, "ROW"), "ROW") if variables.get("ROW") else []
    if len({row.stage for row in selected}) != 1 or not all(row.is_sampled for row in selected):
        raise LabError("name rows of one kind that count the host's instructions, as in `make profile ROW=stream-64`")
    module, top = choice(variables, "MODULE", "rust", "c"), number(variables, "TOP", 25, 1, 10_000)
    workshop = Workshop.open(settings_of(selected[0].stage, module, variables).kernel)
    found = measure(selected, module, variables)
    if not found.succeeded:
        raise LabError("a run failed; its output is above")

    for row in selected:
        costs = found.measurements[row.name]
        print(f"{row.name}, {module}: {costs['host']:,.0f} instructions of the host for each message\n")
        for owner in Owner.TRANSPORT, Owner.CORE, Owner.DEVICE:
            calls = by_call(found.profiles[row.name], owner, row.is_tcp)
            hottest = sorted(calls, key=calls.__getitem__, reverse=True)[:top]
            names = tool(workshop, "llvm-cxxfilt", given="".join(f"{symbol.name}\n" for symbol in hottest))
            lines = [[f"[{symbol.module}] {name}"[:LONGEST_NAME], f"{calls[symbol]:,.0f}"]
                     for symbol, name in zip(hottest, names.splitlines())]
            print(table([f"The {owner}", f"{sum(calls.values()):,.0f}"], lines), end="")
    return 0

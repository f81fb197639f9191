# SPDX-License-Identifier: GPL-2.0
"""`make profile`: where the instructions of one row go."""

import bisect
import subprocess
from collections import Counter
from collections.abc import Iterable

from ..build import BUILD, Workshop, inside
from ..report import LabError, say
from ..settings import Variables, choice, number
from . import rows
from .measure import measure, settings_of
from .tables import table

# A prime, so that samples do not fall in step with the messages.
PERIOD = 40009
RECORD = (f"perf record --quiet --all-cpus --event cpu-clock --count {PERIOD} --no-buildid --synth=no --no-bpf-event "
          "--output /tmp/perf.data --")
KEEP = 'cp /tmp/perf.data "$SHARE" && cat /proc/kallsyms >"$SHARE/kallsyms"'
LONGEST_NAME = 130


def attribute(addresses: Iterable[int], kallsyms: str) -> Counter[tuple[str, str]]:
    """Counts the samples of each module and symbol."""
    lines = (line.split() for line in kallsyms.splitlines())
    symbols = sorted((int(address, 16), (module[0].strip("[]") if module else "kernel", name))
                     for address, kind, name, *module in lines if kind in "tTwW" and not name.startswith("__pfx_"))
    starts = [start for start, _ in symbols]
    places = (bisect.bisect_right(starts, address) for address in addresses)
    return Counter(symbols[place - 1][1] if place else ("user space", "-") for place in places)


def run(variables: Variables) -> int:
    selected = rows.select([variables["ROW"]], "ROW") if variables.get("ROW") else []
    if len(selected) != 1 or selected[0] == rows.MEMORY or selected[0].stage.wall_clock:
        raise LabError("name one row that counts instructions, as in `make profile ROW=stream-64`")
    row, module, top = selected[0], choice(variables, "MODULE", "rust", "c"), number(variables, "TOP", 50, 1, 10_000)
    workshop = Workshop.open(settings_of(row.stage, module, variables).kernel)
    output = BUILD / "profile" / f"{row.name.replace('/', '-')}-{module}"
    output.mkdir(parents=True, exist_ok=True)
    found = measure(selected, module, {**variables, "SHARE": str(output)}, RECORD, KEEP)
    if not found.succeeded:
        raise LabError(f"the run of {row.name} failed")

    def tool(*argv: str, given: str = "") -> list[str]:
        done = subprocess.run(workshop.command(argv), input=given, capture_output=True, text=True)
        if done.returncode:
            raise LabError(f"{argv[0]} failed: {done.stderr.strip()}")
        return done.stdout.splitlines()

    addresses = tool("perf", "script", "--force", "--fields", "ip", "--input", inside(output / "perf.data"))
    samples = attribute((int(address, 16) for address in addresses), (output / "kallsyms").read_text())
    cost, total = found.measurements[row.name]["ns_per_message"], samples.total()

    def line(label: str, count: int) -> list[str]:
        return [label[:LONGEST_NAME], f"{count / total:.1%}", f"{cost * count / total:,.0f}"]

    modules: Counter[str] = Counter()
    for (owner, _), count in samples.items():
        modules[owner] += count
    hottest = samples.most_common(top)
    names = tool("llvm-cxxfilt", given="".join(f"{name}\n" for (_, name), _ in hottest))
    print(f"{row.name}, {module}: {cost:,.0f} instructions per message, sampling included; {total} samples\n")
    print(table(["Module", "Share", "Per message"], [line(*item) for item in modules.most_common()]), end="")
    print(table(["Symbol", "Share", "Per message"],
                [line(f"[{owner}] {name}", count) for ((owner, _), count), name in zip(hottest, names)]), end="")
    say(f"perf.data and kallsyms are in {output}")
    return 0

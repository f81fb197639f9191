# SPDX-License-Identifier: GPL-2.0
"""The benchmark's tables, in Markdown that also reads well on a terminal."""

import statistics
from collections.abc import Callable, Sequence

from .measure import Measurement
from .results import Entry
from .rows import (BURST_GOAL, CONNECT, FAMILIES, MAIN, MEMORY, MOVE, SCALE, SOCKET_GOAL, SOCKET_LOADS, SOCKETS,
                   ULP_GOALS, ZERO_COPY_SIZES, Row, socket_row, zero_copy_row)

Figure = Callable[[Measurement], float]
MEMORY_LINES = {
    "idle_end_of_16": ("one end of an idle connection, of 16 (KiB)", 1024),
    "idle_end_of_64": ("one end of an idle connection, of 64 (KiB)", 1024),
    "idle_end_after_burst": ("the same, 10 s after a burst (KiB)", 1024),
    "unread_message": ("an unread 64-byte message (B)", 1),
}
EVENTS = {"Doorbells": ["send_doorbells", "recv_doorbells"], "Interrupts": ["interrupts"],
          "DMA mappings": ["dma_map_phys", "dma_map_sg"]}


def table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    widths = [max(3, *(len(row[column]) for row in [heading, *rows])) for column in range(len(heading))]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = [[row[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:]))]
             for row in [heading, rule, *rows]]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n"


def cell(entry: Entry, column: str, figure: Figure) -> str:
    """The median of the runs and, if there are several, their range."""
    if column not in entry.runs:
        return "-"
    if not (values := [figure(run) for run in entry.runs[column]]):
        return "failed"
    spread = f" ({min(values):,.0f} to {max(values):,.0f})" if len(values) > 1 else ""
    return f"{statistics.median(values):,.0f}{spread}"


def comparison(entry: Entry, label: str, figure: Figure, more_is_better: bool = False) -> list[str]:
    c, rust = ([figure(run) for run in entry.runs.get(column, [])] for column in ("c", "rust"))
    ratio = "-"
    if c and rust and min(*c, *rust) > 0:
        ratio = f"{(statistics.median(c) / statistics.median(rust)) ** (-1 if more_is_better else 1):.2f}"
    return [label, cell(entry, "c", figure), cell(entry, "rust", figure), ratio]


def field(*path: str, unit: float = 1) -> Figure:
    def figure(run: Measurement) -> float:
        for name in path[:-1]:
            run = run[name]
        return float(run[path[-1]]) / unit
    return figure


def goal(entry: Entry) -> str:
    if entry.row.goal is None:
        return ""
    missed = entry.ratio is not None and entry.ratio < entry.row.goal
    return f"{'missed ' if missed else ''}{entry.row.goal}"


def host_line(entry: Entry) -> list[str]:
    return [*comparison(entry, entry.row.name, field("host")), goal(entry),
            *(cell(entry, column, field(whose)) for whose in ("transport", "device") for column in ("c", "rust"))]


def event_line(entry: Entry) -> list[str]:
    def count(column: str, names: Sequence[str]) -> str:
        runs = entry.runs.get(column)
        return f"{sum(runs[0]['events'][name] for name in names):.2f}" if runs and "events" in runs[0] else "-"
    return [entry.row.name, *(count(column, names) for names in EVENTS.values() for column in ("c", "rust"))]


def wall_clock_lines(entry: Entry) -> list[list[str]]:
    name = entry.row.name
    if "round-trip" in name:
        return [comparison(entry, f"{name}, median (us)", field("latency", "median_us")),
                comparison(entry, f"{name}, 99% (us)", field("latency", "p99_us"))]
    return [comparison(entry, f"{name} (messages/s)", field("messages_per_second"), more_is_better=True)]


def burst_line(entry: Entry) -> list[str]:
    median, worst = field("latency", "median_us"), field("latency", "worst_us")
    ratio = max((worst(run) / median(run) for run in entry.runs.get("rust", [])), default=None)
    return [entry.row.name, *(cell(entry, column, figure) for column in ("c", "rust") for figure in (median, worst)),
            f"{ratio:.2f}" if ratio else "-", f"{'missed ' if ratio and ratio > BURST_GOAL else ''}{BURST_GOAL}"]


def scale_lines(entry: Entry) -> list[list[str]]:
    if not entry.runs["rust"]:
        return [["failed", "-", "-", "-"]]
    return [[ends, f"{it['bytes_per_end'] / 1024:,.0f}", f"{it['busy']:.1%}", f"{it['reconnect_s'] * 1000:.2f}"]
            for ends, it in entry.runs["rust"][0].items()]


def socket_lines(entries: Sequence[Entry]) -> list[list[str]]:
    """A line for each load, with the families side by side."""
    by_row = {entry.row: entry for entry in entries}
    lines = []
    for load in SOCKET_LOADS:
        rows = [socket_row(family, load) for family in FAMILIES]
        if not any(row in by_row for row in rows):
            continue
        found = [by_row.get(row, Entry(row, {})) for row in rows]
        ours, *rivals, _ = (entry.instructions("reference") for entry in found)
        best = min(filter(None, rivals), default=None)
        ratio = ours / best if ours and best else None
        lines.append([load, *(cell(entry, "reference", field("host")) for entry in found),
                      f"{ratio:.2f}" if ratio else "-",
                      f"{'missed ' if ratio and ratio > SOCKET_GOAL else ''}{SOCKET_GOAL}"])
    return lines


def ulp_lines(entries: Sequence[Entry]) -> list[list[str]]:
    """A line for each row of TCP under sdp-run, beside the kind that it is held to."""
    by_row = {entry.row: entry for entry in entries}
    lines = []
    for family, load, base, most in ULP_GOALS:
        rows = socket_row(family, load), socket_row(base, load)
        if rows[0] not in by_row:
            continue
        found = [by_row.get(row, Entry(row, {})) for row in rows]
        ours, theirs = (entry.instructions("reference", "ns_per_message") for entry in found)
        ratio = ours / theirs if ours and theirs else None
        costs = [cell(entry, "reference", field("ns_per_message")) for entry in found]
        lines.append([f"{family}/{load}", costs[0], FAMILIES[base], costs[1], f"{ratio:.3f}" if ratio else "-",
                      f"{'missed ' if ratio and ratio > most else ''}{most}"])
    return lines


def host_costs(entries: Sequence[Entry], *rows: Row) -> list[float]:
    """Empty unless all of `rows` were measured."""
    costs = {entry.row: entry.instructions("reference") for entry in entries}
    found = [cost for row in rows if (cost := costs.get(row))]
    return found if len(found) == len(rows) else []


def zero_copy_lines(entries: Sequence[Entry]) -> list[list[str]]:
    pairs = {size: host_costs(entries, zero_copy_row("copied", size), zero_copy_row("lent", size))
             for size in ZERO_COPY_SIZES}
    return [[size, *(f"{cost:,.0f}" for cost in pair), f"{pair[1] / pair[0]:.2f}"]
            for size, pair in pairs.items() if pair]


def move_lines(entries: Sequence[Entry]) -> list[list[str]]:
    """For each load, after how many of its messages a move has paid for itself."""
    lines = []
    for load in SOCKET_LOADS:
        rows = MOVE, socket_row("tcp", CONNECT), socket_row("tcp", load), socket_row("moved", load)
        if costs := host_costs(entries, *rows):
            move, saving = costs[0] - costs[1], costs[2] - costs[3]
            lines.append([load, f"{move:,.0f}", f"{saving:,.0f}", f"{move / saving:,.0f}" if saving > 0 else "never"])
    return lines


def render(entries: Sequence[Entry]) -> str:
    cost = field("ns_per_message")
    counted = [entry for entry in entries if entry.row.is_counted and entry.row.stage != SOCKETS]
    return "".join([
        table(["Host instructions per message", "C", "Rust", "C ÷ Rust", "Goal", "C, transport", "Rust, transport",
               "C, device", "Rust, device"], [host_line(entry) for entry in counted if "reference" not in entry.runs]),
        table(["Events per message", *(f"{name}, {module}" for name in EVENTS for module in ("C", "Rust"))],
              [event_line(entry) for entry in counted
               if entry.row in MAIN and any("events" in run for runs in entry.runs.values() for run in runs)]),
        table(["Bursts after pauses (us)", "C, median", "C, worst", "Rust, median", "Rust, worst", "Worst ÷ median",
               "At most"], [burst_line(entry) for entry in entries if entry.in_bursts]),
        table(["Other transports", "All instructions per message"],
              [[entry.row.name, cell(entry, "reference", cost)] for entry in counted if "reference" in entry.runs]),
        table(["Stream sockets, host instructions", *FAMILIES.values(), "SDP ÷ best RDMA rival", "At most"],
              socket_lines(entries)),
        table(["TCP under sdp-run", "Instructions", "Beside", "Its instructions", "Ratio", "At most"],
              ulp_lines(entries)),
        table(["A move, host instructions", "It costs", "It saves on each message", "Messages to repay it"],
              move_lines(entries)),
        table(["SDP write, host instructions", "Copied", "Zero copy", "Ratio"], zero_copy_lines(entries)),
        table(["Kernel memory", "C", "Rust", "C ÷ Rust"],
              [comparison(entry, label, field(key, unit=unit))
               for entry in entries if entry.row == MEMORY for key, (label, unit) in MEMORY_LINES.items()]),
        table(["Idle ends", "Each (KiB)", "Processor busy", "Reconnecting, each lane (ms)"],
              [line for entry in entries if entry.row == SCALE for line in scale_lines(entry)]),
        table(["Wall clock, two guests", "C", "Rust", "Times better"],
              [line for entry in entries if entry.row.stage.wall_clock for line in wall_clock_lines(entry)]),
    ])

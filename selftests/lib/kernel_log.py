# SPDX-License-Identifier: GPL-2.0
"""Judging the kernel's log."""
import functools
import os
import re

from .checks import PATIENCE, wait_for

EXCUSED = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "excused.yaml")
REPORT = re.compile(r"WARNING:|BUG:|kernel BUG|Oops|KASAN|UBSAN|[Pp]anic|blocked for more than|detected stall|"
                    r"general protection|unreferenced object|refcount_t:|list_(add|del) corruption")
ERROR_LEVEL = 3
REPORT_LINES = 150


@functools.cache
def excuses():
    # Imported here because it takes a second in a guest, and most runs have nothing to excuse.
    import yaml
    with open(EXCUSED) as file:
        return yaml.safe_load(file) or []


def is_excused(report, kind):
    text = "\n".join(report)
    return any(re.search(excuse["match"][0], report[0]) and all(re.search(part, text) for part in excuse["match"][1:])
               and excuse.get("module", kind) == kind for excuse in excuses())


def complaints(records, kind):
    """The reports, and the lines at error level outside them, that excused.yaml does not excuse."""
    lines = [line for _, line in records]
    starts = [at for at, line in enumerate(lines) if REPORT.search(line)]
    found, inside = [], set()
    for start, following in zip(starts, [*starts[1:], len(lines)]):
        end = min(following, start + REPORT_LINES)
        inside.update(range(start, end))
        found.append(lines[start:end])
    found += [[line] for at, (level, line) in enumerate(records)
              if level <= ERROR_LEVEL and at not in inside and line.strip("=- ") and "cut here" not in line]
    return ["\n".join(report) for report in found if not is_excused(report, kind)]


def lines_outside_reports(records):
    """Their number. A report is judged by its signature, however long it is, and ends with its stack trace."""
    count, report_start = 0, None
    for _, line in records:
        if REPORT.search(line):
            report_start = count
        count += 1
        if "</TASK>" in line and report_start is not None:
            count, report_start = report_start, None
    return count


def provoke_line(host, provoke, text):
    """Returns a new line of host's log that has text. It may provoke several times, as such lines are rate-limited."""
    def matching():
        return {line for line in host.run("dmesg").splitlines() if text in line}

    def attempt():
        provoke()
        return matching() - before
    before = matching()
    return min(wait_for(attempt, f"{text!r} in the log", 3 * PATIENCE))


class KernelLog:
    def __init__(self):
        self.fd = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        os.lseek(self.fd, 0, os.SEEK_END)

    def take(self):
        """The (level, line) records since the last call."""
        records = []
        while True:
            try:
                prefix, _, text = os.read(self.fd, 8192).decode(errors="replace").partition(";")
            except BlockingIOError:
                return records
            except BrokenPipeError:
                records.append((0, "the log overflowed"))
                continue
            records.append((int(prefix.split(",")[0]) & 7, text.split("\n")[0]))

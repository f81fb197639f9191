# SPDX-License-Identifier: GPL-2.0
"""`make test`: chooses the tests, runs their suites side by side, and counts."""

import functools
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase

from . import ktap, machine, parallel, toolchain
from .build import BUILD, Workshop
from .ktap import Result, Verdict
from .misuse import Misuse
from .report import LabError, say
from .settings import Variables, patterns
from .suites import DURATION, Boot, Cargo, Progress, Record, Script, Suite
from .toolchain import PROJECT

PLAN = PROJECT / "selftests/plan.yaml"
LOGS = BUILD / "logs"
SHOWN_LINES = 100
SHOWN_FAILURES = 5
BRIEF_LINES, BRIEF_WIDTH = 6, 200
LABELS = {Verdict.PASSED: "ok  ", Verdict.FAILED: "FAIL", Verdict.SKIPPED: "skip"}


def every_suite() -> list[Suite]:
    if not PLAN.exists():
        raise LabError(f"{PLAN} is missing")
    scripts = sorted((PROJECT / "scripts/tests").glob("test_*.py"))
    # Cargo is last because it must compile before it can say what tests it has.
    return [*map(Boot, toolchain.root().load_yaml(PLAN)), *map(Script, scripts), Misuse(), Cargo()]


def named(suites: Sequence[Suite], variable: str, globs: Sequence[str]) -> list[Suite]:
    for pattern in globs:
        if not any(fnmatchcase(suite.name, pattern) for suite in suites):
            raise LabError(f"{variable}={pattern} matches none of {', '.join(suite.name for suite in suites)}")
    return [suite for suite in suites if any(fnmatchcase(suite.name, pattern) for pattern in globs)]


def choose(suites: Sequence[Suite], boots: Sequence[str], tests: Sequence[str],
           without: Sequence[str] = ()) -> dict[Suite, list[str]]:
    """A test runs in the first suite that has it or, if suites are chosen too, in each that has it."""
    left_out = named(suites, "WITHOUT", without)
    suites = [suite for suite in named(suites, "BOOT", boots or ["*"]) if suite not in left_out]
    if not suites:
        raise LabError("WITHOUT leaves no suite to run")
    if not tests:
        return {suite: [] for suite in suites}
    chosen: dict[Suite, list[str]] = {}
    taken: set[str] = set()
    unmatched = list(tests)
    for suite in suites:
        if isinstance(suite, Cargo) and not unmatched:
            continue
        offered = suite.tests_or_skips() if boots else suite.tests()
        names = [name for name in offered if any(fnmatchcase(name, pattern) for pattern in tests)]
        if fresh := [name for name in names if boots or name not in taken]:
            chosen[suite] = fresh
        taken.update(names)
        unmatched = [pattern for pattern in unmatched if not any(fnmatchcase(name, pattern) for name in names)]
    if unmatched:
        raise LabError(f"TEST={unmatched[0]} matches no test: `make test LIST=1` names them all")
    return chosen


def line(suite: Suite, result: Result) -> str:
    return f"{LABELS[result.verdict]} {suite.name}: {result.name}{f' ({result.remark})' if result.remark else ''}"


def execute(suite: Suite, only: Sequence[str]) -> list[Result]:
    started = time.monotonic()
    LOGS.mkdir(parents=True, exist_ok=True)
    log = LOGS / f"{suite.name}.log"
    with log.open("wb", buffering=0) as file:
        def write(data: bytes) -> None:
            file.write(data)

        try:
            record = suite.run(only, Progress(write, lambda it: print(line(suite, it) + "\n", end="", flush=True)))
        except LabError as error:
            record = Record([], [str(error)])
    results = record.results
    if record.problems:
        results = [*results, Result("the run as a whole", Verdict.FAILED, "; ".join(record.problems))]
    say(f"{suite.name}: {summary(results)} in {time.monotonic() - started:.0f} s; see {log.relative_to(PROJECT)}")
    return results


def explain(suite: Suite, failures: Sequence[Result], most_lines: int, width: int | None = None) -> None:
    log = (LOGS / f"{suite.name}.log").read_text(errors="replace")
    ending = [text for text in log.splitlines() if not text.startswith(("ok ", "not ok ", "# figures:", DURATION))]
    for result in reversed(failures[:SHOWN_FAILURES]):
        for text in ktap.diagnostics(log, result)[:most_lines] or ending[-most_lines:]:
            print(f"     {suite.name}| {text[:width]}")
        print(line(suite, result))


def summary(results: Sequence[Result]) -> str:
    counts = {verdict: sum(result.verdict is verdict for result in results) for verdict in Verdict}
    return ", ".join(f"{count} {verdict.value}" for verdict, count in counts.items()
                     if count or verdict is not Verdict.SKIPPED)


def run(variables: Variables) -> int:
    at_once = parallel.jobs(variables)
    boots, tests, without = (patterns(variables, name) for name in ("BOOT", "TEST", "WITHOUT"))
    chosen = choose(every_suite(), boots, tests, without)
    too_slow = [] if boots or tests or machine.kvm_works() else [suite for suite in chosen if suite.slow]
    for suite in too_slow:
        say(f"{suite.name} is NOT run, as there is no KVM: `make test BOOT={suite.name}` runs it")
        del chosen[suite]
    if variables.get("LIST") == "1":
        for suite, only in chosen.items():
            print("".join(f"{suite.name}: {name}\n" for name in only or suite.tests()), end="")
        return 0
    # The long builds come first, so that they slow no test that has a deadline.
    workshops = [Workshop.open(flavour) for flavour in sorted({suite.kernel for suite in chosen}, reverse=True)]
    workshops[0].programs()
    order = sorted(chosen, key=lambda suite: (suite.kernel == "debug", -suite.seconds))
    tasks = [functools.partial(execute, suite, chosen[suite]) for suite in order]
    # A debug kernel that has to share a core is so slow that working connections look stalled.
    fast = sum(suite.kernel != "debug" for suite in order)
    alone = max(1, min(at_once, parallel.cores() // 2))
    outcomes = parallel.run_all(tasks[:fast], at_once) + parallel.run_all(tasks[fast:], alone)
    # The end of a long output may be all that is kept of it, so each cause is given again in brief.
    for most_lines, width in (SHOWN_LINES, None), (BRIEF_LINES, BRIEF_WIDTH):
        for suite, results in zip(order, outcomes):
            explain(suite, [result for result in results if result.verdict is Verdict.FAILED], most_lines, width)
    everything = [result for results in outcomes for result in results]
    if failed := [f"{suite.name}: {result.name}" for suite, results in zip(order, outcomes) for result in results
                  if result.verdict is Verdict.FAILED]:
        print(f"failed: {'; '.join(failed)}")
    print(summary(everything))
    verdicts = {result.verdict for result in everything}
    return int(Verdict.FAILED in verdicts or Verdict.PASSED not in verdicts)

# SPDX-License-Identifier: GPL-2.0
"""`make matrix`: the ways of building and installing that are too slow for `make test`."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from . import graft, kernel, ktap, machine, session, toolchain
from .build import Workshop
from .ktap import Result, Verdict
from .report import LabError, say, short_step
from .settings import Settings, Variables, patterns
from .suites import host_environment
from .testing import LABELS, summary
from .toolchain import PROJECT, Root

DATA_TESTS = ("messages", "transfers", "atomics", "regions", "congestion", "credits", "addresses.ipv6",
              "connections.dropped_under_traffic", "sdp_protocol.sizes", "sdp_like_tcp.scripted_data",
              "sdp_zero_copy.read_by_the_peer")


def in_guests(workshop: Workshop, command: str, **variables: str) -> str:
    """Returns what guest a printed."""
    output = session.Captured()
    outcome = session.run(Settings.parse(variables), command, output, workshop=workshop)
    print(output.everything() + outcome.explanation(), end="", flush=True)
    if not outcome.succeeded:
        raise LabError(f"{command} failed in the guest")
    return output.text("a")


def require_passes(text: str) -> None:
    results, problems = ktap.parse(text)
    problems += [f"{result.name} {result.verdict.value}" for result in results if result.verdict is not Verdict.PASSED]
    if problems:
        raise LabError("; ".join(problems))


def graft_module(root: Root) -> None:
    in_guests(Workshop(root, graft.grafted_kernel(root, "graft-module")), "scripts/guest/demo.sh", GUESTS="2")


def graft_builtin(root: Root) -> None:
    command = "[ ! -e /sys/module/rds_rdma/initstate ] && [ ! -e /sys/module/sdp/initstate ] && scripts/guest/demo.sh"
    in_guests(Workshop(root, graft.grafted_kernel(root, "graft-builtin")), command, GUESTS="2")


def graft_kselftest(root: Root) -> None:
    workshop = Workshop(root, graft.grafted_kernel(root, "graft-module"))
    short_step("building the kselftests", workshop.command(["scripts/matrix/kselftest.sh", "kselftest-all"]))
    said = in_guests(workshop, "scripts/matrix/kselftest.sh kselftest", TIMEOUT="2400")
    # `make kselftest` succeeds whatever the tests say. It quotes their output, and gives its verdict with no plan.
    require_passes("\n".join(line.removeprefix("# ") for line in said.splitlines() if line.startswith("# ")))
    require_passes(f"1..1\n{said}")


def gcc_without_ipv6(root: Root) -> None:
    workshop = Workshop(root, kernel.kernel(root, "minimal"))
    config = (workshop.kernel.build / ".config").read_text()
    if "\nCONFIG_CC_IS_GCC=y" not in config or "\nCONFIG_IPV6=" in config:
        raise LabError("the minimal kernel was not built by GCC, or has IPv6")
    workshop.modules("production")


def arm64(root: Root) -> None:
    workshop = Workshop(root, kernel.kernel(root, "arm64"))
    with tempfile.TemporaryDirectory(prefix="rds-lab-") as name:
        run = Path(name)
        (run / "modules").mkdir()
        workshop.modules("test", copy_to=run / "modules")
        machine.write_environment(run, machine.environment(Settings.parse({"BUILD": "test"}), "a", 1))
        (run / "command").write_text(f"selftests/run.py --link rxe --link siw {' '.join(DATA_TESTS)}")
        argv = workshop.command(["scripts/matrix/boot-arm64.sh"], run=run, guest=toolchain.foreign_root("arm64"))
        console = ""
        with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True,
                              errors="replace") as guest:
            for line in guest.stdout or ():
                print(line, end="", flush=True)
                console += line
    require_passes(console)


def linux_7_2(root: Root) -> None:
    tree = kernel.packaged_source(root, "linux-source-7.2")
    short_step("offering Linux 7.2", root.command(["scripts/matrix/refuses-7.2.sh"], {"source": tree.path}))


def packages(root: Root) -> None:
    workshop = Workshop(root, kernel.kernel(root, "fast"))
    workshop.programs()
    with tempfile.TemporaryDirectory(prefix="rds-lab-") as share:
        short_step("building and installing the packages",
                   workshop.command(["scripts/matrix/install-debs.sh"], share=Path(share)))
        in_guests(workshop, "scripts/matrix/use-debs.sh", MODULE="c", SHARE=share)


def clone(_: Root) -> None:
    with tempfile.TemporaryDirectory(prefix="rds-lab-") as folder:
        short_step("cloning", ["git", "clone", "--quiet", PROJECT.as_uri(), folder])
        argv = ["make", "-C", folder, "run", "CMD=scripts/packaging/check-install.sh"]
        if subprocess.run(argv, env=host_environment(), stdin=subprocess.DEVNULL).returncode:
            raise LabError("the clone does not install")


CHECKS: dict[str, Callable[[Root], None]] = {
    "graft-module": graft_module, "graft-kselftest": graft_kselftest, "graft-builtin": graft_builtin,
    "gcc-without-ipv6": gcc_without_ipv6, "arm64": arm64, "linux-7.2": linux_7_2, "packages": packages, "clone": clone,
}


def choose(globs: Sequence[str]) -> list[str]:
    for pattern in globs:
        if not any(fnmatchcase(name, pattern) for name in CHECKS):
            raise LabError(f"CHECKS={pattern} matches none of {', '.join(CHECKS)}")
    return [name for name in CHECKS if any(fnmatchcase(name, pattern) for pattern in globs)]


def execute(name: str, root: Root) -> Result:
    say(f"checking {name}")
    started = time.monotonic()
    try:
        CHECKS[name](root)
    except LabError as error:
        return Result(name, Verdict.FAILED, str(error))
    return Result(name, Verdict.PASSED, f"{time.monotonic() - started:.0f} s")


def run(variables: Variables) -> int:
    names = choose(patterns(variables, "CHECKS") or ["*"])
    root = toolchain.root("matrix-packages.txt")
    results = [execute(name, root) for name in names]
    for result in results:
        print(f"{LABELS[result.verdict]} {result.name} ({result.remark})")
    print(summary(results))
    return int(any(result.verdict is Verdict.FAILED for result in results))

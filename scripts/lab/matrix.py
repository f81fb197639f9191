# SPDX-License-Identifier: GPL-2.0
"""`make matrix`: the kernels, ways of installing and models that are too slow for `make test`."""

import functools
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from . import archive, graft, kernel, ktap, machine, packages, release, session, testing, toolchain
from .build import Workshop, inside
from .ktap import Result, Verdict
from .report import LabError, say, short_step
from .settings import VENDORS, Settings, Variables, patterns
from .suites import Boot, host_environment
from .testing import LABELS, summary
from .toolchain import PROJECT, Root

DATA_TESTS = ("messages", "transfers", "atomics", "regions", "congestion", "credits", "addresses.ipv6",
              "connections.dropped_under_traffic", "sdp_protocol.sizes", "sdp_like_tcp.scripted_data",
              "sdp_zero_copy.read_by_the_peer")
CFI_TESTS = ("messages.sizes", "transfers.sizes_*", "atomics.plain", "regions.same_buffer_again",
             "congestion.own_ports", "connections.dropped_under_traffic", "interfaces.info_*",
             "unloading.with_files_open", "sdp_protocol.sizes", "sdp_like_tcp.scripted_*",
             "sdp_zero_copy.read_by_the_peer")


def require_options(workshop: Workshop, *options: str) -> None:
    """Kconfig drops an option in silence if it lacks what that needs."""
    config = (workshop.kernel.build / ".config").read_text()
    for option in options:
        if f"\nCONFIG_{option if '=' in option else option + '=y'}" not in config:
            raise LabError(f"the {workshop.kernel.flavour} kernel lacks CONFIG_{option}")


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
    problems += [f"{result.name} failed" for result in results if result.verdict is Verdict.FAILED]
    if not any(result.verdict is Verdict.PASSED for result in results):
        problems.append("no test passed")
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


def defconfig(root: Root) -> None:
    workshop = Workshop(root, kernel.kernel(root, "defconfig"))
    require_options(workshop, "CGROUP_RDMA", "WERROR")
    # The kernel is only prepared, so there is no list of its symbols to link against.
    (workshop.kernel.build / "Module.symvers").touch()
    workshop.modules("production", "KBUILD_MODPOST_WARN=1")


def newest_rustc(root: Root) -> None:
    if not (version := archive.newest(archive.versions(archive.offer(root), "rustc"))):
        raise LabError("Debian's backports offer no rustc")
    kernel.source(root)
    newest = toolchain.backported_rustc_root(version)
    workshop = Workshop(newest, kernel.kernel(newest, "minimal"))
    require_options(workshop, f'RUSTC_VERSION_TEXT="rustc {version.partition("+")[0]}')
    workshop.modules("test", "KRUSTFLAGS=-Dwarnings")


def cfi(root: Root) -> None:
    workshop = Workshop(root, kernel.kernel(root, "cfi"))
    require_options(workshop, "CFI", "MODVERSIONS")
    command = f"selftests/run.py --link rxe --link siw {' '.join(CFI_TESTS)}"
    require_passes(in_guests(workshop, command, BUILD="test", TIMEOUT="1200"))


def signed(root: Root) -> None:
    workshop = Workshop(root, kernel.kernel(root, "cfi"))
    in_guests(workshop, 'scripts/matrix/signed.sh "$MODULE_DIR"', BUILD="test")


def other_headers(root: Root) -> None:
    short_step("building for other headers",
               Workshop(root, kernel.kernel(root, "stock")).command(["scripts/matrix/other-headers.sh"]))


def clone(_: Root) -> None:
    with tempfile.TemporaryDirectory(prefix="rds-lab-") as folder:
        short_step("cloning", ["git", "clone", "--quiet", PROJECT.as_uri(), folder])
        argv = ["make", "-C", folder, "run", "CMD=scripts/packaging/check-install.sh"]
        if subprocess.run(argv, env=host_environment(), stdin=subprocess.DEVNULL).returncode:
            raise LabError("the clone does not install")


def outside(group: str, links: Sequence[str], _: Root) -> None:
    """A group of selftests/outside, in a root that has its programs."""
    root = toolchain.root("programs-packages.txt")
    workshop = Workshop(root, kernel.kernel(root, "stock"))
    short_step(f"building the programs of {group}",
               workshop.command(["scripts/matrix/build-outside.sh", group, machine.ENDS["b"]["ADDR"]]))
    options = " ".join(f"--link {link}" for link in links)
    command = f"PATH=$PATH:$PWD/build/outside selftests/run.py --outside {options} {group}"
    require_passes(in_guests(workshop, command, BUILD="test", TIMEOUT="3000"))


def upgrade(_: Root) -> None:
    """The last release does not build for the stock kernel."""
    workshop = Workshop.open("fast")
    modules = inside(release.modules(workshop))
    command = f"RELEASE_MODULES={modules} selftests/run.py --outside --link rxe --link siw last_release"
    require_passes(in_guests(workshop, command, GUESTS="2", KERNEL="fast"))


def model(name: str, variables: dict[str, str], _: Root) -> None:
    """Every selftest that two guests can run, as in the suites `rxe` and `siw`."""
    common = {"GUESTS": "2", "BUILD": "test", "RELAY": "1", "DMA": "bounce", "TIMEOUT": "4000"}
    suite = Boot({"name": name, "variables": common | variables, "command": "selftests/run.py"})
    Workshop.open(suite.kernel).programs()
    results = testing.execute(suite, [])
    if failed := [result.name for result in results if result.verdict is Verdict.FAILED]:
        raise LabError(f"{', '.join(failed)} failed")


MODELS = {f"whole-generic-{link}": {"ADAPTER": "generic", "LINK": link} for link in ("rxe", "siw")}
MODELS |= {f"whole-{vendor}": {"ADAPTER": vendor, "INTERRUPTS": "hard"} for vendor in VENDORS}
CHECKS: dict[str, Callable[[Root], None]] = {
    "graft-module": graft_module, "graft-kselftest": graft_kselftest, "graft-builtin": graft_builtin,
    "gcc-without-ipv6": gcc_without_ipv6, "arm64": arm64, "linux-7.2": linux_7_2, "defconfig": defconfig,
    "newest-rustc": newest_rustc, "cfi": cfi, "signed": signed, "other-headers": other_headers,
    "packages": packages.check, "clone": clone, "upgrade": upgrade,
    "services": functools.partial(outside, "services", ["rxe", "siw"]),
    "mptcp-connect": functools.partial(outside, "mptcp_connect", ["rxe", "siw"]),
    "cpython": functools.partial(outside, "cpython", ["rxe"]),
    **{name: functools.partial(model, name, variables) for name, variables in MODELS.items()},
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

# SPDX-License-Identifier: GPL-2.0
"""`python3 -m lab TARGET`: what the Makefile's targets do. Their variables come in the environment."""

import os
import random
import signal
import subprocess
import sys
from collections.abc import Callable

from . import analyzer, matrix, session, testing
from .bench import benchmark, profile
from .build import BUILD, Workshop, inside
from .report import LabError, say, short_step
from .settings import Settings, Variables, number, switch

SOAKS = {"rds": "soak.py", "streams": "soak_streams.py"}


def required_command(variables: Variables, target: str) -> str:
    if not variables.get("CMD", "").strip():
        raise LabError(f"give a command: make {target} CMD='...'")
    return variables["CMD"]


def in_guests(variables: Variables, command: str | None) -> int:
    outcome = session.run(Settings.parse(variables), command)
    print(outcome.explanation(), end="", file=sys.stderr)
    return outcome.status or int(not outcome.succeeded)


def run(variables: Variables) -> int:
    return in_guests(variables, required_command(variables, "run"))


def shell(variables: Variables) -> int:
    return in_guests(variables, None)


def demo(variables: Variables) -> int:
    return in_guests({**variables, "GUESTS": "2"}, "scripts/guest/demo.sh")


def soak(variables: Variables) -> int:
    seconds = number(variables, "DURATION", 1800, 1, 1_000_000)
    seed = variables.get("SEED") or str(random.randrange(1 << 32))
    traffic = variables.get("TRAFFIC") or "rds"
    if traffic not in SOAKS:
        raise LabError(f"TRAFFIC must be one of {', '.join(SOAKS)}, not {traffic!r}")
    # Streams need no relay, so one guest will do.
    guests = "1" if (traffic, variables.get("GUESTS")) == ("streams", "1") else "2"
    fixed = {"GUESTS": guests, "RELAY": "1" if guests == "2" else "0", "BUILD": "test", "SEED": seed,
             "TIMEOUT": str(seconds + 1200)}
    return in_guests({**variables, **fixed}, f'selftests/{SOAKS[traffic]} --seconds {seconds} --seed "$SEED"')


def fuzz(variables: Variables) -> int:
    seconds = number(variables, "DURATION", 180, 1, 1_000_000)
    seed = number(variables, "SEED", 0, 0, (1 << 32) - 1)
    return subprocess.run(Workshop.open().command(["scripts/fuzz.sh", str(seconds), str(seed)])).returncode


def lint(_: Variables) -> int:
    workshop = Workshop.open()
    status = subprocess.run(workshop.command(["scripts/lint.sh"])).returncode
    for build in ("production", "test"):
        say(f"clippy on the kernel crates, {build} build")
        workshop.modules(build, clippy=True)
    return status


def modules(variables: Variables) -> int:
    settings = Settings.parse(variables)
    clippy = switch(variables, "CLIPPY")
    say(f"the modules are in {Workshop.open(settings.kernel).modules(settings.build, clippy=clippy)}")
    return 0


def doc(_: Variables) -> int:
    workshop = Workshop.open()
    argv = ["scripts/build-docs.sh", inside(workshop.modules("production")), inside(BUILD / "doc")]
    short_step("building the reference", workshop.command(argv))
    say(f"the reference is at {BUILD}/doc/rdma_ulp/index.html")
    return 0


def toolchain(variables: Variables) -> int:
    argv = ["bash", "-c", required_command(variables, "toolchain")]
    return subprocess.run(Workshop.open(Settings.parse(variables).kernel).command(argv)).returncode


TARGETS: dict[str, Callable[[Variables], int]] = {
    "run": run, "shell": shell, "modules": modules, "toolchain": toolchain, "demo": demo, "soak": soak,
    "fuzz": fuzz, "lint": lint, "test": testing.run, "bench": benchmark.run, "profile": profile.run,
    "doc": doc, "rust-analyzer": analyzer.run, "matrix": matrix.run,
}


def main() -> int:
    if len(sys.argv) != 2 or sys.argv[1] not in TARGETS:
        say(f"usage: python3 -m lab {'|'.join(TARGETS)}")
        return 2
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    try:
        return TARGETS[sys.argv[1]](os.environ)
    except LabError as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        say("interrupted")
        return 130


sys.exit(main())

# SPDX-License-Identifier: GPL-2.0
"""The life of our Debian packages on a clean system, with a guest running on that system meanwhile."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from . import cache, console, kernel, machine, toolchain
from .build import Workshop
from .report import LabError, short_step
from .settings import Settings
from .toolchain import Root


@contextmanager
def booted(argv: list[str]) -> Iterator[Callable[[str], None]]:
    """Gives a function that runs one step of use-debs.sh in the guest."""
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, errors="replace") as guest:
        def finish(step: str) -> None:
            for line in guest.stdout or ():
                print(line, end="", flush=True)
                if found := console.reports(line):
                    raise LabError(f"during {step} the guest's kernel reported: {found[0].title}")
                if "use-debs: ready" in line:
                    return
            raise LabError(f"{step} failed in the guest")

        def run(step: str) -> None:
            print(step, file=guest.stdin, flush=True)
            finish(step)

        try:
            finish("booting")
            yield run
        finally:
            guest.kill()


def check(root: Root) -> None:
    workshop = Workshop(root, kernel.kernel(root, "stock"))
    workshop.programs()
    # It grows to several GiB, which /tmp may not hold.
    with tempfile.TemporaryDirectory(prefix="packages-", dir=cache.directory()) as name:
        system, run = Root(Path(name, "root")), Path(name, "run")
        run.mkdir()
        (run / "release").write_text(workshop.kernel.release)
        machine.write_environment(run, machine.environment(Settings.parse({}), "a", 1))
        short_step("building the packages", workshop.command(["scripts/matrix/build-debs.sh"], run=run))
        short_step("copying a clean Debian", ["cp", "-a", str(toolchain.clean_root().path), str(system.path)])

        def apt(step: str) -> None:
            short_step(f"running apt ({step})", system.command(["scripts/matrix/apt-steps.sh", step], {"run": run}))

        def boot(*arguments: str) -> list[str]:
            return workshop.command(["scripts/matrix/boot-debian.sh", *arguments], run=run, guest=system.path)

        apt("kernel")
        with booted(boot()) as in_guest:
            apt("first")
            in_guest("both_protocols")
            with booted(boot("module.sig_enforce=1")) as in_strict_guest:
                in_strict_guest("signatures_enforced")
            apt("other-kernels")
            apt("later")
            in_guest("builds_do_not_mix")
            in_guest("both_protocols")
            apt("remove")
            in_guest("c_module_is_back")

# SPDX-License-Identifier: GPL-2.0
"""Builds the checkout's modules and programs in the toolchain root, into build/."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import cache, kernel, toolchain
from .kernel import Kernel
from .report import short_step
from .settings import default_kernel
from .toolchain import PROJECT, Root

BUILD = PROJECT / "build"
CARGO_ENVIRONMENT = {"CARGO_HOME": "/lab/cargo", "CARGO_TARGET_DIR": "/lab/project/build/cargo"}


def inside(path: Path) -> str:
    """Where a path of the checkout is in the toolchain root and in the guests."""
    return f"/lab/project/{path.relative_to(PROJECT)}"


@dataclass(frozen=True)
class Workshop:
    """The toolchain root with one kernel in it."""

    root: Root
    kernel: Kernel

    @staticmethod
    def open(flavour: str | None = None) -> "Workshop":
        root = toolchain.root()
        return Workshop(root, kernel.kernel(root, flavour or default_kernel()))

    def command(self, argv: Sequence[str], **mounts: Path) -> list[str]:
        cargo = cache.directory() / "cargo"
        cargo.mkdir(exist_ok=True)
        environment = {**CARGO_ENVIRONMENT, "KSRC": "/lab/source", "KERNEL": self.kernel.flavour,
                       "KERNEL_VARIABLES": " ".join(self.kernel.make_variables)}
        return self.root.command(argv, {**self.kernel.mounts, "cargo": cargo, **mounts}, environment)

    def _kbuild(self, name: str, argv: Callable[[str], Sequence[str]], copy_to: Path | None) -> Path:
        """A guest gets copies of the modules, so that a later build cannot change them under it."""
        output = BUILD / "modules" / f"{self.kernel.flavour}-{name}"
        output.parent.mkdir(parents=True, exist_ok=True)
        with cache.locked(output):
            # Time stamps do not tell Kbuild that this is another kernel.
            built_for = output / f".for-{self.kernel.build.name}"
            if not built_for.exists():
                shutil.rmtree(output, ignore_errors=True)
                output.mkdir()
                built_for.touch()
            short_step(f"building the modules ({output.name})",
                       self.command([*argv(inside(output)), *self.kernel.make_variables]))
            if copy_to:
                for module in output.glob("*.ko"):
                    shutil.copy(module, copy_to)
        return output

    def modules(self, build: str, *variables: str, clippy: bool = False, copy_to: Path | None = None) -> Path:
        arguments = [*variables, *(["CONFIG_RDMA_ULP_TEST=y"] if build != "production" else [])]
        arguments += ["CONFIG_RDMA_ULP_KUNIT_TEST=y"] if build == "kunit" else []
        arguments += ["CLIPPY=1", "KRUSTFLAGS=-Dwarnings"] if clippy else []
        # Debug information makes a module ten times as large, and a guest reads all of it at each load.
        arguments += ["CONFIG_DEBUG_INFO="] if self.kernel.flavour == "stock" else []
        name = f"{build}{'-clippy' if clippy else ''}"
        return self._kbuild(name, lambda output: ["scripts/build-modules.sh", "/lab/kernel", output, "-s", *arguments],
                            copy_to)

    def slow_rxe(self, copy_to: Path) -> None:
        self._kbuild("slow-rxe", lambda output: ["scripts/slow-rxe/build.sh", output], copy_to)

    def adapters(self, copy_to: Path) -> None:
        self._kbuild("adapters", lambda output: ["scripts/adapters/build.sh", output], copy_to)

    def programs(self) -> None:
        output = BUILD / "bin"
        output.mkdir(parents=True, exist_ok=True)
        with cache.locked(output):
            short_step("building the tools and test programs",
                       self.command(["scripts/build-programs.sh", inside(output)]))

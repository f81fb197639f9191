# SPDX-License-Identifier: GPL-2.0
"""Kernels that have the project in their own tree."""

from pathlib import Path

from . import cache, kernel
from .kernel import Flavour, Kernel
from .report import short_step
from .toolchain import PROJECT, Root

# Each starts as a copy of the one before it, which leaves little to compile.
FLAVOURS = {
    "graft-module": Flavour(("fast.config", "graft.config"), 50),
    "graft-builtin": Flavour(("fast.config", "graft.config", "builtin.config"), 150),
}


def copy_of(original: Path, kind: str) -> Path:
    def copy(path: Path) -> None:
        parts = [str(part) for part in original.iterdir() if part.name != cache.WHOLE]
        short_step(f"copying {original}", ["cp", "-a", "--reflink=auto", *parts, str(path)])

    return cache.ensure(cache.entry(kind, str(original)), copy)


def grafted_kernel(root: Root, name: str) -> Kernel:
    built = kernel.kernel(root, "fast")
    source = copy_of(built.source, "graft-source")
    with cache.locked(source):
        short_step("grafting", [str(PROJECT / "scripts/graft.sh"), str(source)])
        for step, flavour in FLAVOURS.items():
            built = Kernel(step, source, copy_of(built.build, step), flavour.make_variables, has_ours=True)
            if step == name or not (built.build / "net/rdma_ulp").exists():
                kernel.compile_kernel(root, built, flavour, "5 to 10 minutes")
            if step == name:
                break
    return built

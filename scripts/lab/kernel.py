# SPDX-License-Identifier: GPL-2.0
"""The kernel's source and the lab's builds of it."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import cache
from .report import LabError, long_step
from .toolchain import CONFIG, PROJECT, SUITE, Root

PACKAGE = "linux-source-7.3"
FRAGMENTS = {"fast": ["fast.config"], "debug": ["fast.config", "debug.config"]}
OBJECTS = 1750


@dataclass(frozen=True)
class Source:
    path: Path
    identity: str
    # The user's own tree can change between runs.
    mutable: bool


@dataclass(frozen=True)
class Kernel:
    flavour: str
    source: Path
    build: Path

    @property
    def mounts(self) -> dict[str, Path]:
        return {"source": self.source, "kernel": self.build}

    @property
    def release(self) -> str:
        return (self.build / "include/config/kernel.release").read_text().strip()


def packaged_source(root: Root) -> Source:
    def fetch(path: Path) -> None:
        log = cache.log_of(path)
        try:
            long_step(f"fetching and unpacking {PACKAGE} (about a minute)",
                      root.command(["scripts/fetch-source.sh", PACKAGE, SUITE], {"source": path}),
                      log, lambda output: output.strip().rpartition("\n")[2])
        except LabError:
            if "is not offered" in log.read_text():
                raise LabError(f"Debian no longer offers {PACKAGE}: "
                               "pass KERNEL_SRC=<a Linux 7.3 source tree>") from None
            raise

    path = cache.ensure(cache.entry("source", PACKAGE, SUITE), fetch)
    return Source(path, (path / ".package-version").read_text(), mutable=False)


def own_source(given: str) -> Source:
    path = Path(given).expanduser().resolve()
    if not (path / "net/rds/rds.h").exists():
        raise LabError(f"KERNEL_SRC={given} is not a whole kernel source tree: it has no net/rds/rds.h")
    if (path / ".config").exists():
        raise LabError(f"KERNEL_SRC={given} has been built in: give a clean tree, or run `make mrproper` there")
    return Source(path, str(path), mutable=True)


def source(root: Root) -> Source:
    given = os.environ.get("KERNEL_SRC")
    return own_source(given) if given else packaged_source(root)


def settings(flavour: str) -> list[str]:
    lines = [line for name in FRAGMENTS[flavour] for line in (CONFIG / name).read_text().splitlines()]
    return [line for line in lines if line.startswith(("CONFIG_", "# CONFIG_"))]


def kernel(root: Root, flavour: str) -> Kernel:
    if flavour not in FRAGMENTS:
        raise LabError(f"KERNEL={flavour} is not one of {', '.join(FRAGMENTS)}")
    tree = source(root)
    path = cache.entry(f"kernel-{flavour}", tree.identity, root.compilers(), *settings(flavour))
    result = Kernel(flavour, tree.path, path)

    def progress(output: str) -> str:
        return f"{output.count('  CC ')} of about {OBJECTS} objects"

    def build(_: Path) -> None:
        fragments = [f"/lab/project/{(CONFIG / name).relative_to(PROJECT)}" for name in FRAGMENTS[flavour]]
        long_step(f"building the {flavour} kernel in {path} (10 to 30 minutes on two cores)",
                  root.command(["scripts/build-kernel.sh", *fragments], result.mounts), cache.log_of(path), progress)

    if tree.mutable and (path / cache.WHOLE).exists() and changed_since(tree.path, path / cache.WHOLE):
        (path / cache.WHOLE).unlink()
    # Kbuild tracks its own dependencies, so an interrupted build carries on.
    cache.ensure(path, build, resumable=True)
    return result


def changed_since(tree: Path, stamp: Path) -> bool:
    find = ["find", str(tree), "-name", ".git", "-prune", "-o", "-type", "f", "-cnewer", str(stamp), "-print", "-quit"]
    return bool(subprocess.run(find, capture_output=True, check=True).stdout)

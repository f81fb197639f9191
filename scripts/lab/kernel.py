# SPDX-License-Identifier: GPL-2.0
"""The kernel's source, Debian's build of it, and the lab's."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import archive, cache
from .report import LabError, last_line, long_step
from .toolchain import CONFIG, PROJECT, SUITE, Root

STOCK_RECIPE = ("stock-kernel.sh", "make-metadata.sh", "make-initramfs.sh", "guest/initramfs-init.sh")


@dataclass(frozen=True)
class Flavour:
    fragments: tuple[str, ...]
    objects: int
    make_variables: tuple[str, ...] = ("LLVM=1",)
    base: str = "tinyconfig"
    goals: str = "bzImage modules"


FLAVOURS = {
    "fast": Flavour(("fast.config",), 1750),
    "debug": Flavour(("fast.config", "lean.config", "debug.config"), 1500),
    "cfi": Flavour(("fast.config", "lean.config", "cfi.config"), 1450),
    "defconfig": Flavour(("defconfig.config",), 30, make_variables=(), base="x86_64_defconfig",
                         goals="modules_prepare"),
    "minimal": Flavour(("minimal.config",), 700, make_variables=()),
    "arm64": Flavour(("minimal.config", "arm64.config"), 1100, make_variables=("LLVM=1", "ARCH=arm64"),
                     goals="Image modules"),
}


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
    make_variables: tuple[str, ...]
    # The project is grafted into its source, so it needs no modules from outside.
    has_ours: bool = False

    @property
    def mounts(self) -> dict[str, Path]:
        return {"source": self.source, "kernel": self.build}

    @property
    def has_initramfs(self) -> bool:
        return (self.build / "initramfs").exists()

    @property
    def release(self) -> str:
        return (self.build / "include/config/kernel.release").read_text().strip()


def packaged_source(root: Root, package: str = archive.SOURCE) -> Source:
    def fetch(path: Path) -> None:
        version = archive.source_version(archive.offer(root), package)
        long_step(f"fetching and unpacking {package} {version} (about a minute)",
                  root.command(["scripts/fetch-source.sh", package, version], {"source": path}),
                  cache.log_of(path), last_line)

    path = cache.ensure(cache.entry("source", package, SUITE), fetch)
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


def settings(fragments: Sequence[str]) -> list[str]:
    lines = [line for name in fragments for line in (CONFIG / name).read_text().splitlines()]
    return [line for line in lines if line.startswith(("CONFIG_", "# CONFIG_"))]


def compile_kernel(root: Root, target: Kernel, flavour: Flavour, duration: str) -> None:
    def progress(output: str) -> str:
        return f"{output.count('  CC ')} of about {flavour.objects} objects"

    fragments = [f"/lab/project/{(CONFIG / name).relative_to(PROJECT)}" for name in flavour.fragments]
    long_step(f"building the {target.flavour} kernel in {target.build} ({duration} on two cores)",
              root.command(["scripts/build-kernel.sh", flavour.base, flavour.goals, *flavour.make_variables, "--",
                            *fragments], target.mounts),
              cache.log_of(target.build), progress)


def stock(root: Root) -> Kernel:
    """Debian's binary kernel, of the version of the source in the cache."""
    def entry(tree: Source) -> Path:
        recipe = [(PROJECT / "scripts" / name).read_text() for name in STOCK_RECIPE]
        return cache.entry("kernel-stock", tree.identity, root.compilers(), *recipe)

    def fetch(_: Path) -> None:
        if not (found := archive.stock_packages(offered, tree.identity.strip())):
            raise LabError(f"Debian no longer offers a kernel for {archive.SOURCE}: pass KERNEL=fast, to build one")
        release, packages = found
        long_step(f"fetching Debian's kernel {release}, and making its Rust metadata and siw (about 3 minutes)",
                  root.command(["scripts/stock-kernel.sh", release, *packages], result.mounts),
                  cache.log_of(result.build), last_line)

    if os.environ.get("KERNEL_SRC"):
        raise LabError("KERNEL=stock is Debian's build of its own source: with KERNEL_SRC=, pass KERNEL=fast")
    tree = packaged_source(root)
    if not (entry(tree) / cache.WHOLE).exists():
        offered = archive.offer(root)
        if archive.source_version(offered, archive.SOURCE) != tree.identity.strip():
            (tree.path / cache.WHOLE).unlink()
            tree = packaged_source(root)
    result = Kernel("stock", tree.path, entry(tree), ())
    cache.ensure(result.build, fetch)
    return result


def kernel(root: Root, name: str) -> Kernel:
    if name == "stock":
        return stock(root)
    flavour, tree = FLAVOURS[name], source(root)
    path = cache.entry(f"kernel-{name}", tree.identity, root.compilers(), *settings(flavour.fragments))
    result = Kernel(name, tree.path, path, flavour.make_variables)
    if tree.mutable and (path / cache.WHOLE).exists() and changed_since(tree.path, path / cache.WHOLE):
        (path / cache.WHOLE).unlink()
    # Kbuild tracks its own dependencies, so an interrupted build carries on.
    cache.ensure(path, lambda _: compile_kernel(root, result, flavour, "10 to 30 minutes"), resumable=True)
    return result


def changed_since(tree: Path, stamp: Path) -> bool:
    find = ["find", str(tree), "-name", ".git", "-prune", "-o", "-type", "f", "-cnewer", str(stamp), "-print", "-quit"]
    return bool(subprocess.run(find, capture_output=True, check=True).stdout)

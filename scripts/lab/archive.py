# SPDX-License-Identifier: GPL-2.0
"""What Debian's backports offer."""

import re
import subprocess
from collections.abc import Iterable, Set

from .report import LabError
from .toolchain import Root

SOURCE = "linux-source-7.3"
IMAGE = re.compile(r"linux-binary-(\d[^-]*)-amd64")
Offer = Set[tuple[str, str]]


def offer(root: Root) -> Offer:
    """Every package with each of its versions."""
    done = subprocess.run(root.command(["scripts/archive.sh", "list"], {}), capture_output=True, text=True)
    if done.returncode:
        raise LabError(f"cannot read Debian's archive: {' '.join(done.stderr.splitlines()[-2:])}")
    return {(name, version) for name, version in map(str.split, done.stdout.splitlines())}


def newest(versions: Iterable[str]) -> str | None:
    def numbers(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)]

    ordered = sorted(versions, key=numbers)
    return ordered[-1] if ordered else None


def versions(offered: Offer, package: str) -> list[str]:
    return [version for name, version in offered if name == package]


def stock_packages(offered: Offer, version: str) -> tuple[str, list[str]] | None:
    """The release of that version's kernel and its packages, if the archive has them all."""
    for name, its_version in offered:
        if its_version == version and (match := IMAGE.fullmatch(name)):
            abi = match[1]
            names = [*(f"linux-{part}-{abi}-amd64" for part in ("binary", "base", "modules", "headers")),
                     f"linux-headers-{abi}-common", f"linux-kbuild-{abi}"]
            if all((name, version) in offered for name in names):
                return f"{abi}-amd64", [f"{name}={version}" for name in names]
    return None


def source_version(offered: Offer, package: str) -> str:
    """The newest. A signed image comes days after its source, so one that has its image goes first."""
    found = versions(offered, package)
    if version := newest(it for it in found if stock_packages(offered, it)) or newest(found):
        return version
    advice = ": pass KERNEL_SRC=<a Linux 7.3 source tree>, for which the lab builds a kernel" * (package == SOURCE)
    raise LabError(f"Debian no longer offers {package}{advice}")

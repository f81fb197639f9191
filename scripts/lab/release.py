# SPDX-License-Identifier: GPL-2.0
"""Builds the modules of the last release, out of the checkout's history."""

import shutil
from pathlib import Path

from . import cache
from .build import BUILD, Workshop, inside
from .report import short_step
from .toolchain import PROJECT

COMMIT = "69d5558093fb11b3cbcffaaed3c480144099ce86"


def modules(workshop: Workshop) -> Path:
    home = BUILD / "release" / f"{COMMIT[:7]}-{workshop.kernel.build.name}"
    source, output, archive = home / "source", home / "modules", home / "source.tar"
    home.mkdir(parents=True, exist_ok=True)
    with cache.locked(home):
        short_step("taking the last release from git",
                   ["git", "-C", str(PROJECT), "archive", f"--output={archive}", COMMIT])
        shutil.unpack_archive(archive, source)
        build = ["scripts/build-modules.sh", "/lab/kernel", inside(output), "-s", *workshop.kernel.make_variables]
        short_step("building the last release", workshop.command(["env", "--chdir", inside(source), *build]))
    return output

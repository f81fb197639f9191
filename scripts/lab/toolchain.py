# SPDX-License-Identifier: GPL-2.0
"""The toolchain root: a Debian 13 tree that builds everything and is the guests' file system."""

import getpass
import json
import os
import platform
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import cache
from .report import LabError, long_step

SUITE = "trixie"
PROJECT = Path(__file__).resolve().parents[2]
CONFIG = PROJECT / "scripts/config"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
COMPILERS = ("clang-", "lld-", "rustc", "bindgen")
PASSED_ON = ("TERM", "CI", "http_proxy", "https_proxy", "no_proxy")


def packages() -> list[str]:
    lines = (CONFIG / "packages.txt").read_text().splitlines()
    return sorted(name for line in lines for name in line.partition("#")[0].split())


def need(program: str, package: str) -> None:
    if not shutil.which(program):
        raise LabError(f"{program} is missing: install the package {package}")


def unshare() -> list[str]:
    user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    # With a PID namespace nothing that was started inside outlives the command, nor the command its caller.
    return ["setpriv", "--pdeathsig", "KILL", "unshare", *user, "--mount", "--pid", "--fork", "--kill-child"]


def check_host() -> None:
    if platform.machine() != "x86_64":
        raise LabError("the lab needs an x86-64 host; `make KDIR=...` builds the modules without it")
    need("unshare", "util-linux")
    need("setpriv", "util-linux")
    if subprocess.run([*unshare(), "true"], stderr=subprocess.DEVNULL).returncode:
        raise LabError("cannot make a mount namespace: run as root, or allow unprivileged user namespaces")


def check_bootstrap() -> None:
    need("mmdebstrap", "mmdebstrap")
    if not KEYRING.exists():
        raise LabError("Debian's archive keys are missing: install the package debian-archive-keyring")
    if os.geteuid() != 0:
        need("newuidmap", "uidmap")
        user, ranges = getpass.getuser(), Path("/etc/subuid")
        if not ranges.exists() or f"\n{user}:" not in "\n" + ranges.read_text():
            raise LabError(f"{user} has no subordinate ids: "
                           f"run `sudo usermod -v 200000-265535 -w 200000-265535 {user}`")


def bootstrap(path: Path) -> None:
    check_bootstrap()

    def progress(output: str) -> str:
        return (f"{output.count('Get:')} fetched, {output.count('Unpacking ')} unpacked, "
                f"{output.count('Setting up ')} set up, of about 350 packages")

    # Going through tar leaves every file owned by the caller, who can then enter and delete the root.
    pipeline = ('mmdebstrap --verbose --variant=apt --format=tar --keyring="$1" --include="$2" "$3" - '
                '| tar -x --no-same-owner --exclude="./dev/*" -C "$4"')
    long_step(f"installing the toolchain in {path} (about 3 minutes, 3 GiB)",
              ["bash", "-o", "pipefail", "-c", pipeline, "-", str(KEYRING), ",".join(packages()), SUITE, str(path)],
              cache.log_of(path), progress)
    (path / "lab").mkdir()
    (path / "etc/hosts").touch()


@dataclass(frozen=True)
class Root:
    path: Path

    def compilers(self) -> str:
        """The versions of all that shapes a kernel's binaries."""
        found = []
        for stanza in (self.path / "var/lib/dpkg/status").read_text().split("\n\n"):
            fields = dict(line.split(": ", 1) for line in stanza.splitlines() if ": " in line)
            name = fields.get("Package", "")
            if name.startswith(COMPILERS) and not name.startswith(("clang-format", "clang-t")):
                found.append(f"{name}={fields['Version']}")
        return " ".join(sorted(found))

    def command(self, argv: Sequence[str], mounts: Mapping[str, Path],
                env: Mapping[str, str] | None = None) -> list[str]:
        """The host command that runs argv inside the root, with each of `mounts` at /lab/NAME."""
        variables = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/tmp", "LANG": "C.UTF-8",
                     "PYTHONDONTWRITEBYTECODE": "1"}
        variables |= {name: os.environ[name] for name in PASSED_ON if name in os.environ}
        variables |= env or {}
        binds = [f"{name}={source}" for name, source in {"project": PROJECT, **mounts}.items()]
        return [*unshare(), str(PROJECT / "scripts/enter-root.sh"), str(self.path), *binds, "--",
                *(f"{name}={value}" for name, value in variables.items()), *argv]

    def load_yaml(self, path: Path) -> Any:
        """The root has PyYAML, so the host need not."""
        convert = "import json, sys, yaml; json.dump(yaml.safe_load(sys.stdin), sys.stdout)"
        result = subprocess.run(self.command(["python3", "-c", convert], {}), input=path.read_text(),
                                capture_output=True, text=True)
        if result.returncode:
            raise LabError(f"{path} is not valid YAML: {' '.join(result.stderr.split()[-30:])}")
        return json.loads(result.stdout)


def root() -> Root:
    check_host()
    path = cache.ensure(cache.entry("root", SUITE, *packages()), bootstrap)
    # The guests mount their modules here, and cannot make it: their root is read-only.
    (path / "usr/lib/modules").mkdir(exist_ok=True)
    return Root(path)

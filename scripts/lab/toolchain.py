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


def packages(*lists: str) -> list[str]:
    lines = [line for name in lists for line in (CONFIG / name).read_text().splitlines()]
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


def bootstrap(what: str, path: Path, names: Sequence[str], *options: str) -> None:
    check_bootstrap()

    def progress(output: str) -> str:
        return (f"{output.count('Get:')} packages fetched, {output.count('Unpacking ')} unpacked, "
                f"{output.count('Setting up ')} set up")

    # Going through tar leaves every file owned by the caller, who can then enter and delete the root.
    pipeline = 'mmdebstrap "${@:2}" - | tar -x --no-same-owner --exclude="./dev/*" -C "$1"'
    arguments = ["--verbose", "--format=tar", f"--keyring={KEYRING}", f"--include={','.join(names)}", *options, SUITE]
    long_step(f"installing {what} in {path}", ["bash", "-o", "pipefail", "-c", pipeline, "-", str(path), *arguments],
              cache.log_of(path), progress)
    (path / "lab").mkdir()
    (path / "etc/hosts").touch()
    # The guests mount their modules here, and cannot make it: their root is read-only.
    (path / "usr/lib/modules").mkdir(exist_ok=True)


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


def root_of(what: str, names: Sequence[str], *options: str) -> Root:
    return Root(cache.ensure(cache.entry("root", SUITE, *names, *options),
                             lambda path: bootstrap(what, path, names, "--variant=apt", *options)))


def root(*more_lists: str) -> Root:
    check_host()
    return root_of("the toolchain (about 390 packages, 2 minutes, 3 GiB)", packages("packages.txt", *more_lists))


def clean_root() -> Root:
    return root_of("a clean Debian", packages("debian-packages.txt"))


def backported_rustc_root(version: str) -> Root:
    names = [*packages("newest-rustc-packages.txt"),
             *(f"{name}={version}" for name in ("rustc", "rustfmt", "rust-src", "libstd-rust-dev")),
             f"libstd-rust-{'.'.join(version.split('.')[:2])}={version}"]
    lists, script = '"$1"/etc/apt/sources.list', (PROJECT / "scripts/backports.sh").read_text()
    add_backports = f"sh -s {lists} >{lists}.d/backports.list <<'END'\n{script}END"
    return root_of(f"rustc {version}", names, f"--setup-hook={add_backports}")


def foreign_root(architecture: str) -> Path:
    """Its packages are only unpacked, since this host cannot run their scripts."""
    names = packages(f"{architecture}-packages.txt")
    options = "--variant=extract", f"--architectures={architecture}"
    return cache.ensure(cache.entry(f"guest-{architecture}", SUITE, *names),
                        lambda path: bootstrap(f"a file system for {architecture}", path, names, *options))

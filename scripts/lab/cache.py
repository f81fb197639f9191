# SPDX-License-Identifier: GPL-2.0
"""Cache entries, named by what they are made from and marked only when whole."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .report import say

WHOLE = ".whole"


def directory() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    path = Path(base, "rds-rust").absolute()
    path.mkdir(parents=True, exist_ok=True)
    return path


def entry(kind: str, *inputs: str) -> Path:
    digest = hashlib.sha256("\0".join(inputs).encode()).hexdigest()
    return directory() / f"{kind}-{digest[:12]}"


def log_of(path: Path) -> Path:
    return path.with_name(path.name + ".log")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    with path.with_name(path.name + ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another process that is making {path}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def ensure(path: Path, make: Callable[[Path], None], resumable: bool = False) -> Path:
    """Makes the entry unless it is whole. What an interrupted `make` left is kept only if `resumable`."""
    if (path / WHOLE).exists():
        return path
    with locked(path):
        if not (path / WHOLE).exists():
            if path.exists() and not resumable:
                shutil.rmtree(path)
            path.mkdir(exist_ok=True)
            make(path)
            os.sync()
            (path / WHOLE).touch()
    return path

# SPDX-License-Identifier: GPL-2.0
"""Files, commands and system calls that the rest builds on."""
import contextlib
import ctypes
import os
from collections.abc import Iterator

from .checks import check
from .ksft import cmd

libc = ctypes.CDLL(None, use_errno=True)


def raise_errno():
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def read(path):
    with open(path, "rb", buffering=0) as file:
        return file.read().decode(errors="replace").strip()


def write(path, value):
    with open(path, "wb", buffering=0) as file:
        file.write(f"{value}\n".encode())


def attempt(command):
    """Runs a command, given as a list or as words, and returns its exit status and output."""
    words = command.split() if isinstance(command, str) else [str(word) for word in command]
    check(not isinstance(command, str) or " >" not in command, f"no shell runs {command!r}")
    done = cmd(words, fail=False, timeout=None)
    return done.ret, done.stdout + done.stderr


def run(command):
    status, output = attempt(command)
    check(status == 0, f"{command} exited with {status}: {output[-2000:]}")
    return output


def mount_once(kind, path):
    if not os.path.ismount(path):
        run(f"mount -t {kind} {kind} {path}")


def built_file(name):
    """Where the Makefile has put a program or library: beside the tests, or on the PATH."""
    here = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    paths = [os.path.join(directory, name) for directory in (here, *os.get_exec_path())]
    found = [path for path in paths if os.path.isfile(path)]
    check(found, f"{name} is not built: run make in selftests/")
    return found[0]


@contextlib.contextmanager
def real_time() -> Iterator[None]:
    """Keeps the kernel's workers from running on this CPU between the thread's calls."""
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))

# SPDX-License-Identifier: GPL-2.0
"""Loading, unloading and identifying rds_rdma."""
import os

from . import system

SYSFS = "/sys/module/rds_rdma"
PARAMETERS = f"{SYSFS}/parameters"
SYSCTLS = "/proc/sys/net/rds/ib"
DEBUGFS = "/sys/kernel/debug/rds_rdma"
LAYER_DEBUGFS = "/sys/kernel/debug/rdma_ulp"

kinds_by_build = {}


def loaded(name="rds_rdma"):
    return os.path.exists(f"/sys/module/{name}/initstate")


def load(parameters, name="rds_rdma"):
    system.run(["modprobe", name, *(f"{key}={value}" for key, value in parameters.items())])


def unload(name="rds_rdma"):
    if system.libc.delete_module(name.encode(), os.O_NONBLOCK):
        system.raise_errno()


def kind():
    """Tells "rust" from "c" by the module's own symbols. Reading them is slow, so it is done once for each build."""
    if not loaded():
        return None
    with open(f"{SYSFS}/notes/.note.gnu.build-id", "rb") as file:
        build = file.read()
    if build not in kinds_by_build:
        symbols = system.run(["grep", "-F", "[rds_rdma]", "/proc/kallsyms"])
        kinds_by_build[build] = "rust" if " _R" in symbols else "c" if " rds_ib_xmit\t" in symbols else "unknown"
    return kinds_by_build[build]


def connections():
    """The lines of debugfs, as dictionaries."""
    lines = system.read(f"{DEBUGFS}/connections").splitlines()
    return [dict(word.split("=", 1) for word in line.split()) for line in lines]

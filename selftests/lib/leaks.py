# SPDX-License-Identifier: GPL-2.0
"""What must be back where it began once the module has unloaded."""
import os
import time

from . import module, system

KMEMLEAK = "/sys/kernel/debug/kmemleak"
# kmemleak reports no object younger than this.
KMEMLEAK_AGE = 5


def pinned_pages():
    system.write("/proc/sys/vm/stat_refresh", 1)
    words = system.read("/proc/vmstat").split()
    acquired, released = (int(words[words.index(f"nr_foll_pin_{what}") + 1]) for what in ("acquired", "released"))
    return acquired - released


def rdma_resources():
    """The objects of each device that `rdma resource` counts, as {"DEVICE KIND": count}."""
    found = {}
    for line in system.run("rdma resource show").splitlines():
        _, device, *words = line.split()
        found.update({f"{device.rstrip(':')} {kind}": int(count) for kind, count in zip(words[::2], words[1::2])})
    return found


def live_objects():
    """The safe layer's own counts that are not 0. Only a test build keeps them."""
    path = f"{module.LAYER_DEBUGFS}/objects"
    lines = system.read(path).splitlines() if os.path.exists(path) else []
    return {name: int(count) for name, count in (line.rsplit(None, 1) for line in lines) if int(count)}


def census():
    return {"pinned pages": pinned_pages(), **rdma_resources()}


def since(baseline):
    """What differs from the baseline, as {what: excess}."""
    now = census()
    excess = {what: now.get(what, 0) - baseline.get(what, 0) for what in now | baseline}
    return {what: count for what, count in excess.items() if count} | live_objects()


def unreferenced_memory():
    """kmemleak's reports. An object is reported by the second scan that finds it unchanged."""
    system.write(KMEMLEAK, "scan")
    time.sleep(KMEMLEAK_AGE)
    system.write(KMEMLEAK, "scan")
    return system.read(KMEMLEAK)

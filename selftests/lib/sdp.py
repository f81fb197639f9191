# SPDX-License-Identifier: GPL-2.0
"""sdp.ko's numbers, settings and files."""
from . import module, system
from .checks import wait_for

AF_SDP = 27
SOL_SDP, SDP_STATUS, SDP_OFFER_TIMEOUT, SDP_STAY = 1027, 2, 3, 4
SYSCTLS = "/proc/sys/net/sdp"
DEBUGFS = "/sys/kernel/debug/sdp"
# The parameters of rds_rdma that sdp has too.
SHARED_PARAMETERS = ("poll_mode",)


def loaded() -> bool:
    return module.loaded("sdp")


def holders() -> int:
    return int(system.read("/sys/module/sdp/refcnt"))


def unload() -> None:
    """A closed socket holds the module until the peer has all that it wrote."""
    wait_for(lambda: not holders(), "closed sockets to finish sending")
    module.unload("sdp")


def evict() -> None:
    """Unloads it, even if a test has left a closed socket with a dead peer."""
    if holders():
        system.write(f"{DEBUGFS}/reset", "all")
    unload()


def counters() -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, system.read(f"{DEBUGFS}/counters").splitlines())}


def sockets(file: str = "sockets") -> list[dict[str, str]]:
    lines = system.read(f"{DEBUGFS}/{file}").splitlines()
    return [dict(word.split("=", 1) for word in line.split()) for line in lines]


def state() -> list[str]:
    """What helps to explain a failure."""
    if not loaded():
        return []
    counted = " ".join(f"{name}={value}" for name, value in counters().items() if value)
    lines = [line for file in ("sockets", "tcp") for line in system.read(f"{DEBUGFS}/{file}").splitlines()[:8]]
    return [*lines, f"sdp: {counted}"]

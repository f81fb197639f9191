# SPDX-License-Identifier: GPL-2.0
"""What a boot offers, judged from the variables of `make run`, so that the host can tell as well as the guest."""
import os

from . import system

MODULES = {"rust": ("rust", "rust"), "c": ("c", "c"), "mixed": ("rust", "c")}


def modules():
    """Which module each host is meant to run."""
    return dict(zip("ab", MODULES[os.environ.get("MODULE", "rust")]))


def link():
    return os.environ.get("LINK", "rxe")


def features(on_link):
    variable = os.environ.get
    arguments = variable("APPEND") or system.read("/proc/cmdline")
    present = {on_link: True, "two guests": variable("GUESTS") == "2", "one guest": variable("GUESTS") != "2",
               "relay": variable("RELAY") == "1", "icount": variable("ICOUNT") == "1",
               "test build": variable("BUILD") == "test", "production build": variable("BUILD") == "production",
               "pmem": "memmap=" in arguments, "sdp": variable("MODULE", "rust") == "rust",
               "kmemleak": "kmemleak=on" in arguments, "lockdep": variable("KERNEL") == "debug",
               "slow rxe": variable("SLOW_RXE") == "1", "lab": "GUESTS" in os.environ,
               "stock kernel": variable("KERNEL", "stock") == "stock", "little memory": variable("MEMORY") == "512",
               "cgroups": variable("KERNEL", "stock") in ("stock", "debug")}
    return {feature for feature, there in present.items() if there}

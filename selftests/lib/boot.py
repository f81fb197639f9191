# SPDX-License-Identifier: GPL-2.0
"""What a boot offers, judged from the variables of `make run`, so that the host can tell as well as the guest."""
import os

from . import adapter, system

MODULES = {"rust": ("rust", "rust"), "c": ("c", "c"), "mixed": ("rust", "c")}


def modules():
    """Which module each host is meant to run."""
    return dict(zip("ab", MODULES[os.environ.get("MODULE", "rust")]))


def link():
    return os.environ.get("LINK", "rxe")


def offered(on_link):
    """Each thing that a test can need, and whether this boot has it."""
    variable = os.environ.get
    arguments = variable("APPEND") or system.read("/proc/cmdline")
    kernel = variable("KERNEL", "stock")
    return {
        "rxe": on_link == "rxe",
        "siw": on_link == "siw",
        "lab": "GUESTS" in os.environ,
        "one guest": variable("GUESTS") != "2",
        "two guests": variable("GUESTS") == "2",
        "can add ports": variable("GUESTS") == "2" and variable("PORTS") == "1",
        "relay": variable("RELAY") == "1",
        "icount": variable("ICOUNT") == "1",
        "test build": variable("BUILD") == "test",
        "production build": variable("BUILD") == "production",
        "sdp": variable("MODULE", "rust") == "rust",
        "slow rxe": variable("SLOW_RXE") == "1",
        "model": adapter.NAME != "none",
        "discarding model": adapter.vendor(on_link) == "bnxt_re",
        "read sinks": on_link == "siw" or not adapter.vendor(on_link),
        "plain drivers": adapter.NAME == "none",
        "own driver id": not adapter.vendor(on_link),
        "atomics": adapter.has_atomics(on_link),
        "RNR retry": adapter.has_rnr_retry(on_link),
        "large receives": adapter.vendor(on_link) != "erdma",
        "regions": adapter.region_pages(on_link) > 0,
        "little memory": variable("MEMORY") == "512",
        "pmem": "memmap=" in arguments,
        "kmemleak": "kmemleak=on" in arguments,
        "lockdep": kernel == "debug",
        "failslab": kernel == "debug",
        "stock kernel": kernel == "stock",
        "cgroups": kernel in ("stock", "debug"),
        "nftables": kernel in ("stock", "debug"),
    }


def features(on_link):
    return {feature for feature, there in offered(on_link).items() if there}

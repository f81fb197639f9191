# SPDX-License-Identifier: GPL-2.0
"""Faults between the guests, made by the lab's relay (RELAY=1), and power cuts."""
import os

from . import system
from .checks import PATIENCE, wait_for


def shared(name):
    return os.path.join(os.environ["SHARE"], name)


def applied():
    return system.read(shared("relay.applied")) if os.path.exists(shared("relay.applied")) else None


def impair(**faults):
    """Sets loss (per cent), delay_ms, outage or lose_rtu, and returns once it is in force."""
    order = " ".join(f"{name}={value}" for name, value in faults.items())
    system.write(shared("relay"), order)
    wait_for(lambda: applied() == order, "the relay to obey")


def heal():
    if applied() != "loss=0":
        impair(loss=0)


def dropped():
    def read():
        return dict(word.split("=") for word in system.read(shared("relay.stats")).split())
    return int(wait_for(read, "the relay's figures")["dropped"])


def reboot_b():
    system.write(shared("reboot-b"), "")
    wait_for(lambda: not os.path.exists(shared("reboot-b")), "b to boot", 10 * PATIENCE)

# SPDX-License-Identifier: GPL-2.0
"""The counts of ticks that found work which an event should have started."""
from . import info, module, sdp
from .checks import check_equal
from .guest import Guest


def check_none(guest: Guest) -> None:
    """Runs in a guest's agent. Each test loads the modules afresh, so the counts are of that test alone."""
    if guest.module == "rust" and module.loaded():
        check_equal(info.counters()["ib_tick_rescues"], 0, "ib_tick_rescues: ticks that RDS traffic waited for")
    if sdp.loaded():
        check_equal(sdp.counters()["tick_rescues"], 0, "tick_rescues: ticks that SDP traffic waited for")

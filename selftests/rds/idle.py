# SPDX-License-Identifier: GPL-2.0
"""Idle connections run no timer, share one heartbeat, and still notice a dead peer."""
import time

from lib import relay, system
from lib.checks import SLOWDOWN, check, figures, wait_for
from lib.host import Host
from lib.registry import test
from lib.traffic import connect, ping_pong

LANES = 12
TRACEFS = "/sys/kernel/tracing"
WORK_EVENT = f"{TRACEFS}/events/workqueue/workqueue_execute_start/enable"
# A heartbeat within 2 s, 5 s without progress, and the tick that finds that.
NOTICE_SECONDS = 7.5


def timers_that_expire(_: Host, seconds: float) -> int:
    """Those of connections. `run_later` is the work item that each has for its timer."""
    system.mount_once("tracefs", TRACEFS)
    system.write(f"{TRACEFS}/trace", "")
    system.write(WORK_EVENT, 1)
    time.sleep(seconds)
    system.write(WORK_EVENT, 0)
    return system.read(f"{TRACEFS}/trace").count("run_later")


def wait_until_idle(*hosts: Host) -> None:
    for host in hosts:
        wait_for(lambda: host.call(timers_that_expire, 1.2) == 0, "the connections' timers to stop")


def lanes_up(host: Host) -> int:
    return sum(line["state"] == "up" for line in host.debugfs_connections())


@test(ours="ab")
def no_timer_and_one_heartbeat(a: Host, b: Host) -> None:
    lanes = [connect(a, b, tos=tos) for tos in range(LANES)]
    wait_until_idle(a, b)
    before = a.count("ib_tx_cq_event")
    time.sleep(4)
    probes = a.count("ib_tx_cq_event") - before
    figures(probes=probes)
    # In one guest both ends count.
    check(1 <= probes < LANES, f"{LANES} idle lanes sent {probes} probes")
    watching = a.start(timers_that_expire, 3)
    while watching.running():
        ping_pong(*lanes[0])
    check(watching.result() > 0, "traffic did not start the tick again")
    wait_until_idle(a, b)


@test(ours="ab", needs=["two guests", "relay"])
def every_lane_notices_a_dead_peer(a: Host, b: Host) -> None:
    lanes = [connect(a, b, tos=tos) for tos in range(LANES)]
    wait_until_idle(a, b)
    relay.impair(outage=1)
    start = time.monotonic()
    wait_for(lambda: lanes_up(a) == 0, "every lane to be dropped")
    seconds = time.monotonic() - start
    figures(seconds=seconds)
    # The rest is for a busy machine. Lanes that were probed one by one would take 2 s each.
    check(seconds < (NOTICE_SECONDS + 4) * SLOWDOWN, f"it took {seconds:.1f} s")
    relay.heal()
    ping_pong(*lanes[-1])

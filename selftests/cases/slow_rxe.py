# SPDX-License-Identifier: GPL-2.0
"""Destroying a QP while rxe is handing it a packet, on a copy of rxe that pauses just there."""
from harness.checks import check, check_equal, figures
from harness.registry import test
from harness.storm import reset_at_random
from harness.traffic import Traffic

PARAMETERS = "/sys/module/rdma_rxe/parameters"
RESETS = 80


def reset_under_pauses(a, b, pauses, pause_ms):
    for counter in pauses, "qps_gone":
        a.write(f"{PARAMETERS}/{counter}", 0)
    traffic = Traffic(a, b)
    a.change(f"{PARAMETERS}/pause_ms", pause_ms)
    storm = a.start(reset_at_random, 1, 0.05, 0.2)
    storm.reach(RESETS, 200)
    storm.stop()
    a.write(f"{PARAMETERS}/pause_ms", 0)
    traffic.advance()
    messages = traffic.finish()
    paused, gone = (int(a.read(f"{PARAMETERS}/{counter}")) for counter in (pauses, "qps_gone"))
    figures(reconnects=a.reconnects(), pauses=paused, qps_gone=gone, messages=messages)
    check(paused >= RESETS // 4, f"only {paused} packets paused")
    check_equal(gone, 0, "packets whose QP was destroyed under them")


@test(ours="ab", needs=["slow rxe", "rxe", "one guest"], seconds=300)
def packet_from_the_network(a, b):
    reset_under_pauses(a, b, "pauses_in_softirq", 30)


@test(ours="a", needs=["slow rxe", "rxe", "one guest"], seconds=300)
def packet_from_the_same_device(a):
    """It comes in a task, outside RCU, and the pause is longer than a grace period of RCU."""
    reset_under_pauses(a, a, "pauses_in_task", 100)

# SPDX-License-Identifier: GPL-2.0
"""Destroying a QP while rxe is handing it a packet, on a copy of rxe that pauses just there."""
from lib.checks import check, check_equal, figures, wait_for
from lib.registry import test
from lib.storm import reset_at_random
from lib.stream_traffic import await_no_connections, join, listen
from lib.traffic import Traffic

PARAMETERS = "/sys/module/rdma_rxe/parameters"
RESETS = 80
BACKLOG_LIMIT = 256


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


@test(ours="ab", needs=["slow rxe", "rxe", "one guest"], seconds=300)
def packet_after_a_reset_that_did_not_last(a, b):
    """The link is slow, so that the peer's packets still arrive when the grace period has ended."""
    for host in a, b:
        host.run_afterwards(f"tc qdisc del dev {host.netdev} root")
        host.run(f"tc qdisc add dev {host.netdev} root netem delay 10ms rate 100mbit")
    a.change(f"{PARAMETERS}/error_after_reset", "Y")
    reset_under_pauses(a, b, "pauses_in_softirq", 30)


@test(ours="a", needs=["slow rxe", "rxe", "one guest", "sdp"], seconds=300)
def closed_qps_do_not_pile_up(a):
    """Beyond the backlog a connection stays, and so counts against max_connections, until its QP has gone."""
    beyond = 8
    listener = listen(a)
    ends = [end for _ in range((BACKLOG_LIMIT + beyond) // 2) for end in join(a, listener)]
    listener.close()
    a.write(f"{PARAMETERS}/qps_held", 0)
    a.change(f"{PARAMETERS}/hold_closed_qps", "Y")
    for end in ends:
        end.close()
    wait_for(lambda: int(a.read(f"{PARAMETERS}/qps_held")) == len(ends), "every QP to begin its grace period")
    wait_for(lambda: len(a.sdp_sockets()) <= beyond, "the connections in the backlog to end")
    check_equal(len(a.sdp_sockets()), beyond, "connections that wait for their QP")
    a.write(f"{PARAMETERS}/hold_closed_qps", "N")
    await_no_connections(a, a)

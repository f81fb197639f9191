# SPDX-License-Identifier: GPL-2.0
"""Ring sizes and credit flow control."""
import time

from lib.checks import check, during, figures, rounds, wait_for
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.registry import test
from lib.traffic import Flow, connect, exchange, ping_pong
from lib.uapi import KIB, MIB

RINGS = 1, 2, 3, 5, 16, 255, 256, 257, 1024
ACTIVITY = "ib_tx_cq_event", "ib_rx_cq_event", "send_immediate_retry", "send_delayed_retry", "ib_tx_throttle", \
    "ib_tx_ring_full", "ib_tasklet_call"


def tune_ours(hosts, **sysctls):
    for host in hosts:
        if host.ours:
            host.tune(**sysctls)


def activity(hosts):
    return sum(counters[name] for counters in (host.counters() for host in hosts) for name in ACTIVITY)


def wait_for_silence(*hosts):
    def silent():
        before = activity(hosts)
        time.sleep(0.4)
        return activity(hosts) == before
    wait_for(silent, "the link to fall silent")


@test(ours="a", seconds=240)
@ksft_variants([KsftNamedVariant("with_credits", 1), KsftNamedVariant("without_credits", 0)])
def ring_sizes(a, b, flow_control):
    for ring in RINGS:
        with during(f"rings of {ring}"):
            tune_ours((a, b), flow_control=flow_control, max_send_wr=ring, max_recv_wr=ring)
            ends = connect(a, b)
            resets = a.drops(b.address)
            exchange(*ends, [16 * KIB, 70000, 0])
            exchange(*ends, [40], rounds(min(ring + 50, 320)))
            check(a.drops(b.address) == resets, "the connection was dropped")


@test(ours="ab")
@ksft_variants([KsftNamedVariant("extended", 1), KsftNamedVariant("plain", 0)])
def larger_than_window(a, b, extensions):
    """Both ends use up their credits at once. Each must still be able to grant more, and then stop granting."""
    tune_ours((a, b), flow_control=1, max_recv_wr=8, extensions=extensions)
    ends = connect(a, b)
    resets = a.drops(b.address)
    exchange(*ends, [MIB, 100, MIB // 2])
    for host in a, b:
        for counter in "ib_tx_throttle", "ib_tx_credit_updates", "ib_rx_credit_updates":
            check(host.count(counter) > 0, f"{counter} did not count on {host.role}")
    check(a.drops(b.address) == resets, "the connection was dropped")
    wait_for_silence(a, b)


@test(ours="ab", needs=["two guests"])
@ksft_variants([KsftNamedVariant("sender", "a"), KsftNamedVariant("receiver", "b")])
def asked_by_one_end(a, b, which):
    (a if which == "a" else b).tune(flow_control=1, max_recv_wr=8)
    exchange(*connect(a, b), count=48)


@test(ours="ab", needs=["two guests"])
def throttled_sender_is_idle(a, b):
    """The receiver stops granting when unread messages reach its cap on memory."""
    tune_ours((a, b), flow_control=1, max_recv_wr=16)
    b.tune(max_recv_allocation=256)
    flow = Flow(*connect(a, b), [64 * KIB], 64, reading=False)
    wait_for(lambda: b.count("ib_rx_alloc_limit") and a.count("ib_tx_throttle"), "the sender to run out of credits")
    wait_for_silence(a)
    check(a.unacknowledged() > 0, "the sender was not held back")
    flow.start_reading()
    flow.finish()


@test(ours="b", needs=["two guests"])
def receive_memory_cap(a, b):
    """At the cap nothing more is taken in and nothing is lost; reading starts the flow again."""
    cap, length, count = 512, 64 * KIB, 96
    b.tune(max_recv_allocation=cap, max_recv_wr=32)
    left, right = connect(a, b, send_buffer=8 * MIB)
    before = b.count("recv_queued")
    flow = Flow(left, right, [length], count, reading=False)
    wait_for(lambda: b.count("ib_rx_alloc_limit"), "the cap to be reached")
    time.sleep(1)
    held = (b.count("recv_queued") - before) * length
    figures(cap_kib=cap * 4, unread_kib=held // KIB)
    check(held <= cap * 4 * KIB + MIB, f"{held} bytes are unread, more than the cap and one largest message")
    flow.start_reading()
    flow.finish()
    ping_pong(left, right)

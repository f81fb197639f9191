# SPDX-License-Identifier: GPL-2.0
"""Ring sizes and credit flow control."""
import time

from lib.checks import check, check_equal, during, figures, rounds, wait_for
from lib.credit_modes import CREDIT_MODES, check_mode, skip_unless_possible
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
@ksft_variants(CREDIT_MODES)
def ring_sizes(a, b, sysctls):
    skip_unless_possible(a, sysctls)
    for ring in RINGS:
        with during(f"rings of {ring}"):
            tune_ours((a, b), max_send_wr=ring, max_recv_wr=ring, **sysctls)
            ends = connect(a, b)
            check_mode(a, b, sysctls)
            resets = a.drops(b.address)
            exchange(*ends, [16 * KIB, 70000, 0])
            exchange(*ends, [40], rounds(min(ring + 50, 320)))
            check(a.drops(b.address) == resets, "the connection was dropped")


@test(ours="ab", tags=["sample-siw"])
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


@test(ours="ab", needs=["two guests", "RNR retry"])
@ksft_variants([KsftNamedVariant("sender", 1), KsftNamedVariant("receiver", -1)])
def asked_by_one_end(a, b, order):
    """a connects. An end that asks grants credits, and an end that accepts such a request grants its own."""
    asking, other = (a, b)[::order]
    asking.tune(extensions=0, flow_control=1, max_recv_wr=8)
    ends = connect(a, b)
    check_equal((a.uses_credits(b.address), b.uses_credits(a.address)), (True, asking is a), "who is paced")
    exchange(*ends, count=48)
    check(asking.count("ib_tx_credit_updates") and other.count("ib_rx_credit_updates"), "no credits were granted")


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

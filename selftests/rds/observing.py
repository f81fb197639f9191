# SPDX-License-Identifier: GPL-2.0
"""Seeing why: debugfs, the log, drop counters and tracepoints."""
import errno
import os
import time

from lib import system
from lib.checks import check, check_equal, during, fails_with, figures, wait_for
from lib.kernel_log import KernelLog, provoke_line
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.module import DEBUGFS, LAYER_DEBUGFS, PARAMETERS
from lib.operations import Target
from lib.registry import test
from lib.traffic import connect, exchange, ping_pong
from lib.uapi import PAGE, READ

TRACEFS = "/sys/kernel/tracing"
EVENTS = f"{TRACEFS}/events/rds_rdma"
LOG_LINES_A_PERIOD, LOG_PERIOD_SECONDS = 10, 5
KEYS = {"local", "remote", "tos", "state", "device", "qp", "version", "features", "fragment", "send_ring", "recv_ring",
        "credits", "memory", "drops", "last_drop", "last_drop_age_ms", "failed_attempts", "last_failed_attempt",
        "last_failed_attempt_age_ms"}


@test(ours="a", adds_connections=True)
def connection_line(a, b):
    a.tune(max_send_wr=40, max_recv_wr=48)
    connect(a, b, tos=19)
    line = a.debugfs_connection(b.address, 19)
    check_equal(KEYS - set(line), set(), "missing keys")
    check_equal((line["local"], line["state"], line["device"]), (a.address, "up", a.device), "the line")
    queue_pairs = a.run(f"rdma resource show qp link {a.device}/1")
    check(f" lqpn {line['qp']} " in queue_pairs, f"QP {line['qp']} is not among {queue_pairs}")
    for ring, most in ("send_ring", 40), ("recv_ring", 48):
        used, size = map(int, line[ring].split("/"))
        check(used <= size <= most, f"{ring}={line[ring]}")
    check(int(line["memory"]) >= int(line["recv_ring"].split("/")[0]) > 0, f"receives and memory: {line}")
    if not b.ours:
        check_equal(line["fragment"], "4096", "fragment size with a C peer")


def drop_counters(host):
    return {name: value for name, value in host.counters().items() if name.startswith("ib_drop_")}


def reset_and_read_log(host, which):
    log = KernelLog()
    host.reset(which)
    return wait_for(lambda: [line for _, line in log.take() if "rds_rdma" in line], "a line in the log")


@test(ours="ab", needs=["two guests"])
def drop_is_explained(a, b):
    ends = connect(a, b)
    before, far_before = drop_counters(a), b.count("ib_drop_")
    earlier = a.debugfs_connection(b.address)
    logged = a.call(reset_and_read_log, f"{a.address} {b.address} 0")[0]
    ping_pong(*ends)
    reasons = [name[len("ib_drop_"):] for name, value in drop_counters(a).items() if value > before[name]]
    line = a.debugfs_connection(b.address)
    drops, attempts = (int(line[key]) - int(earlier[key]) for key in ("drops", "failed_attempts"))
    check_equal((drops, drops + attempts), (1, a.count("ib_drop_") - sum(before.values())), "drops in debugfs")
    check(line["last_drop"] == "reset" and "reset" in reasons, f"{line} after a reset, with {reasons} counted")
    check(0 <= int(line["last_drop_age_ms"]) < 60000, f"{line}")
    check(a.address in logged and b.address in logged and any(reason in logged for reason in reasons),
          f"the log says {logged!r} of a drop for {reasons}")
    check(b.count("ib_drop_") > far_before, "the other end counted no drop")


@test(ours="ab", needs=["rxe"])
def drop_line_has_the_wc_status(a, b):
    target = Target(a, b, PAGE)
    target.cookie = 0x00777700

    def provoke():
        target.refused(READ, [(0, PAGE)])
        ping_pong(target.user, target.owner)
    line = provoke_line(a, provoke, "dropped: remote_access")
    check("remote_access (WC status 10: remote access error, vendor_err 0x0)" in line, line)


def count_log_lines(host, left, right, count):
    log, start = KernelLog(), time.monotonic()
    for _ in range(count):
        host.reset()
        ping_pong(left, right)
    return len(log.take()), time.monotonic() - start


@test(ours="a")
def log_is_rate_limited(a):
    count = 40
    lines, seconds = a.call(count_log_lines, *connect(a, a), count)
    figures(resets=count, log_lines=lines)
    periods = 2 + seconds // LOG_PERIOD_SECONDS
    check(0 < lines <= periods * LOG_LINES_A_PERIOD, f"{lines} lines in {seconds:.1f} s")


@test(ours="a")
def bad_reset_orders(a):
    ends = connect(a, a)
    resets = a.reconnects()
    for order in "everything", a.address, f"{a.address} {a.address} 256", f"{a.address} nowhere 0", "x" * 5000:
        with during(order[:40]), fails_with(errno.EINVAL):
            a.reset(order)
    with fails_with(errno.ENOENT):
        a.reset(f"{a.address} 10.87.9.9 0")
    ping_pong(*ends)
    check_equal(a.reconnects(), resets, "reconnects")
    check(not a.modes(DEBUGFS)["reset"] & 0o022, "others than root may reset connections")


@test(ours="a", needs=["test build"])
def object_counts_move(a):
    """The leak check after every test rests on these."""
    idle = a.live_objects()
    connect(a, a)
    grown = [name for name, count in a.live_objects().items() if count > idle.get(name, 0)]
    check(len(grown) >= 3 and any("dma" in name for name in grown), f"a connection added only {grown}")


@test(ours="a", needs=["production build"])
def no_fault_injection_in_production(a):
    check(not os.path.exists(f"{LAYER_DEBUGFS}/fault"), "a production build can inject faults")


def traced_events(host):
    lines = [line for line in system.read(f"{TRACEFS}/trace").splitlines() if not line.startswith("#")]
    with open(f"{TRACEFS}/trace", "w"):
        pass
    return lines


def trace(host, on):
    system.mount_once("tracefs", TRACEFS)
    host.change(f"{EVENTS}/enable", int(on))
    traced_events(host)
    return [name for name in os.listdir(EVENTS) if os.path.isdir(f"{EVENTS}/{name}")]


@test(ours="a")
def tracepoints(a, b):
    declared = a.call(trace, True)
    ends = connect(a, b)
    a.reset()
    exchange(*ends, [100, 20000])
    lines = a.call(traced_events)
    fired = {name for name in declared if any(f" {name}: " in line for line in lines)}
    for subject in "cm", "state", "post", "complet", "drop":
        check(any(subject in name for name in fired), f"no {subject} event among {sorted(fired)}")
    check(any("drop" in line and b.address in line for line in lines), "no drop event names the peer")
    figures(events=len(lines))
    a.call(trace, False)
    a.reset()
    ping_pong(*ends)
    check_equal(a.call(traced_events), [], "events while tracing is off")


def poll_contexts(host):
    """For each completion traced, whether it was handled in a softirq: the third of the context flags."""
    return {line.split("] ", 1)[1][2] in "sH" for line in traced_events(host) if "complet" in line.split(": ")[1]}


@test(ours="ab", needs=["two guests"])
@ksft_variants([KsftNamedVariant("softirq", "softirq"), KsftNamedVariant("workqueue", "workqueue")])
def poll_mode(a, b, mode):
    a.unload()
    a.load(poll_mode=mode)
    check_equal(a.read(f"{PARAMETERS}/poll_mode"), mode, "the parameter")
    ends = connect(a, b)
    a.call(trace, True)
    exchange(*ends)
    check_equal(a.call(poll_contexts), {mode == "softirq"}, "completions handled in a softirq")

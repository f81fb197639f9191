# SPDX-License-Identifier: GPL-2.0
"""What an ordinary user can monitor: the metrics, `rdsctl health`, and the module and the limits in `rdsctl status`."""
import json
import os
import re
import subprocess

from lib import stream_traffic, system
from lib.checks import check, check_equal, wait_for
from lib.limits import USER
from lib.registry import SELFTESTS, test
from lib.traffic import connect, exchange, ping_pong

ALERTS = os.path.join(os.path.dirname(SELFTESTS), "monitoring/alerts.yml")


def rdsctl(host, words):
    """The exit status and the output, for a user without privileges."""
    return host.attempt(f"setpriv --reuid={USER} --regid={USER} --clear-groups rdsctl {words}")


def rdsctl_json(host, words, status):
    found, output = rdsctl(host, f"--json {words}")
    check_equal(found, status, f"the status of {words}, with {output!r}")
    return json.loads(output.splitlines()[0])


class Metrics:
    def __init__(self, host, words=""):
        status, self.text = rdsctl(host, f"stats --prometheus {words}")
        check_equal(status, 0, self.text)
        lines = [line.rsplit(" ", 1) for line in self.text.splitlines() if not line.startswith("#")]
        check_equal(len(dict(lines)), len(lines), "series that differ")
        self.series = [(series.partition("{")[0], dict(re.findall(r'(\w+)="([^"]*)"', series)), int(value))
                       for series, value in lines]
        self.names = {name for name, _, _ in self.series}

    def values(self, name, **labels):
        return [value for found, has, value in self.series if found == name and labels.items() <= has.items()]

    def expect(self, name, values, **labels):
        check_equal(self.values(name, **labels), values, f"{name} {labels}")


def lint(_host, text):
    done = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def send_to_nobody(a):
    sock = a.socket()
    for _ in range(3):
        sock.send((a.absent_neighbour(), 9), b"x")
    return sock


@test(ours="ab", needs=["lab", "sdp"], adds_connections=True)
def pass_promtool_and_feed_the_alerts(a, b):
    stream_traffic.ping_pong(*stream_traffic.connect(a, b))
    # The core lists the four halves of these alike.
    for tos in 0, 4:
        connect(a, a, address="link_local", tos=tos)
    ends = connect(a, b)
    a.reset(f"{a.address} {b.address} 0")
    ping_pong(*ends)
    send_to_nobody(a)
    metrics = Metrics(a)

    check_equal(a.call(lint, metrics.text), (0, ""), "promtool's verdict")
    counters = {f"rds_{name}_total" for name in a.counters()} | {f"sdp_{name}_total" for name in a.sdp_counters()}
    check_equal(counters - metrics.names, set(), "counters that are missing")
    check_equal(re.findall(r"kernel's counter (\w+)", metrics.text), [], "counters without a help of their own")
    loop = {"local": a.link_local, "scope": a.read(f"/sys/class/net/{a.netdev}/ifindex")}
    metrics.expect("rds_connection_up", [1] * 4, **loop)
    metrics.expect("rds_connection_up", [1], tos="4", passive="true", **loop)
    metrics.expect("rds_module_info", [1], module="rust", build=a.read("/sys/module/rds_rdma/version"))

    rules = system.read(ALERTS)
    named = set(re.findall(r"\b(?:rds|sdp)_\w+", " ".join(re.findall(r"expr: (.*)", rules))))
    check(named, "the rules name no metric")
    check_equal(named - metrics.names, set(), "metrics that only the rules have")
    pairs = {pair for name, labels, _ in metrics.series if name in named for pair in labels.items()}
    check_equal(set(re.findall(r'(\w+)!?="(\w+)"', rules)) - pairs, set(), "label values that only the rules have")
    labels = {"instance", *(label for label, _ in pairs)}
    check_equal(set(re.findall(r"\$labels\.(\w+)", rules)) - labels, set(), "labels that only the rules have")

    check_equal(Metrics(a, "send_pong").names, {"rds_send_pong_total"}, "the metrics that a name chooses")


@test(ours="a", needs=["lab"], adds_connections=True)
def follow_a_connection(a, b):
    lane = {"local": a.address, "remote": b.address, "tos": "0"}
    ends = connect(a, b)
    before = Metrics(a)
    ends[0].send(ends[1].name, bytes(5000))
    ends[1].receive()
    ends[1].send(ends[0].name, bytes(300))
    ends[0].receive()
    after = Metrics(a)
    for name, gain in ("sent_bytes", 5000), ("received_bytes", 300):
        (old,) = before.values(f"rds_connection_{name}_total", **lane)
        after.expect(f"rds_connection_{name}_total", [old + gain], **lane)
    after.expect("rds_connection_info", [1], device=a.device, **lane)

    start = int(a.run("date +%s"))
    a.reset(f"{a.address} {b.address} 0")
    exchange(*ends, [100])
    send_to_nobody(a)
    metrics = Metrics(a)
    metrics.expect("rds_connection_drops_by_reason_total", [1], reason="reset", **lane)
    metrics.expect("rds_connection_up", [1], **lane)
    for name, value in ("up", 0), ("waiting", 1), ("queued_messages", 3), ("drops_total", 0):
        metrics.expect(f"rds_connection_{name}", [value], remote=a.absent_neighbour())
    (since,) = metrics.values("rds_connection_state_change_timestamp_seconds", **lane)
    check(start - 1 <= since <= int(a.run("date +%s")), f"it came up at {since}, after a reset at {start}")


@test(ours="a", needs=["lab"], adds_connections=True)
def health_names_the_peer_that_is_down(a, b):
    ends = connect(a, b)
    a.reset()
    ends[0].send(ends[1].name, b"waits for an ordinary reconnect")
    check_equal(rdsctl_json(a, "health --grace 60", 0), {"healthy": True, "down": []}, "the verdict")

    sock = send_to_nobody(a)
    (down,) = wait_for(lambda: [found for found in rdsctl_json(a, "health --grace 0.3", 1)["down"]
                                if found["last_failed_attempt"]], "an attempt to fail")
    check_equal((down["remote"], down["messages"], down["last_drop"]), (a.absent_neighbour(), 3, None), "the peer")
    status, table = rdsctl(a, "health --grace 0")
    check(status == 1 and re.search(rf"\n{a.address} +{a.absent_neighbour()} +0 +\d+s +3 +- +[a-z_]+\n", table), table)

    sock.close()
    check_equal(rdsctl(a, "health --grace 60")[0], 0, "the status once nothing waits")
    status, output = a.attempt("unshare --net rdsctl health")
    check(status == 1 and "initial network namespace" in output, f"in another namespace: {output}")


@test(ours="a only", needs=["lab"])
def of_the_c_module(a, b):
    for end in connect(a, b):
        end.close()
    a.unload()
    wait_for(lambda: not b.connected(a.address), "the connection to go down")
    sock = b.socket()
    sock.send((a.address, 9), b"x")
    (down,) = rdsctl_json(b, "health --grace 0", 1)["down"]
    check_equal((down["remote"], down["tos"]), (a.address, 0), "the peer")
    metrics = Metrics(b)
    sock.close()
    rdsctl_json(b, "health", 0)
    a.load()

    metrics.expect("rds_module_info", [1], module="c")
    for name, value in ("up", 0), ("waiting", 1):
        metrics.expect(f"rds_connection_{name}", [value], remote=a.address, tos="0")
    check_equal(b.call(lint, metrics.text), (0, ""), "promtool's verdict")
    # As root, who alone can read the guest's modules.dep.
    status, output = b.attempt("rdsctl status --require rust")
    check(status == 1 and "the C module serves RDS, and the Rust module is not installed" in output, output)
    rdsctl_json(b, "status --require c", 0)


@test(ours="a", needs=["lab"])
def required_module(a):
    rdsctl_json(a, "status --require rust", 0)
    check("Rust module serves RDS" in rdsctl_json(a, "status --require c", 1)["problem"], "the cause")
    a.unload()
    for words in "status --require rust", "health":
        status, output = rdsctl(a, words)
        check(status == 1 and "rds_rdma is not loaded" in output, f"{words}: {output}")
    Metrics(a).expect("rds_module_info", [1], module="none")


@test(ours="ab", needs=["lab"], parameters={"max_peer_connections": 1, "rds_ib_mr_1m_pool_size": 64})
def limits(a, b):
    def peer_limit():
        (found,) = (it for it in rdsctl_json(a, "status", 0)["limits"] if it["name"] == "max_peer_connections")
        return found["used"], found["limit"], found["reached"]

    check_equal(peer_limit(), (0, 1, False), "the limit on peers")
    ping_pong(b.socket(), a.socket())
    check_equal(peer_limit(), (1, 1, True), "the limit on peers")
    table = rdsctl(a, "status")[1]
    check(re.search(r"\nrds +max_peer_connections +- +1 +1 +reached\n", table), table)
    metrics = Metrics(a)
    metrics.expect("rds_limit_used", [1], limit="max_peer_connections")
    metrics.expect("rds_limit_size", [64], limit="mr_1m_pool", device=a.device)

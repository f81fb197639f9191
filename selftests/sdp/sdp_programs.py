# SPDX-License-Identifier: GPL-2.0
"""Unmodified programs over SDP, and the tools that put them there and watch them."""
import errno
import json
import re
import sys
import time

from lib import system, web
from lib.checks import PATIENCE, SLOWDOWN, check, check_equal, during, figures, wait_for
from lib.host import Host
from lib.ksft import KsftNamedVariant, ksft_pr, ksft_variants
from lib.moving import move_at_once
from lib.programs import MAY_MOVE, Program, check_outcome, digest, echo_client, echo_server, scratch, serving
from lib.registry import test

APART = ["two guests", "lab", "sdp"]
PORT, QPERF_PORT = 4100, 19765
MIB = 1 << 20


@test(needs=APART)
def qperf(a: Host, b: Host) -> None:
    with serving(b, QPERF_PORT, ["env", f"LD_PRELOAD={system.built_file('listen_early.so')}", "qperf"]):
        output = a.run(f"qperf {b.address} --time 1 --timeout {PATIENCE} sdp_lat sdp_bw")
        wait_for(lambda: b.read("/sys/module/sdp/refcnt") == "0", "the server's child to close its socket")
    results = dict(re.findall(r"(latency|bw)\s+=\s+([\d.]+ \S+)", output))
    check(len(results) == 2 and all(float(value.split()[0]) > 0 for value in results.values()), f"qperf: {output}")
    check_equal((a.sdp_count("connects"), b.sdp_count("accepts")), (2, 2), "connects and accepts")
    check(b.sdp_count("rx_bytes") > 0, "no data went over SDP")
    ksft_pr(f"qperf: {results}")


# Each of these takes some seconds, as what is sent before the move goes by TCP.
class Iperf3:
    SIZE = 4 * MIB
    least_bytes = SIZE // 4

    def server(self, b: Host, port: int) -> list[object]:
        return ["iperf3", "--server", "--port", port]

    def client(self, a: Host, address: str, port: int) -> list[object]:
        # With --no-delay the server makes its listener anew, while it has a connection on that port.
        return ["iperf3", "--client", address, "--port", port, "--bytes", self.SIZE, "--bitrate", "16M", "--no-delay",
                "--json"]

    def verify(self, a: Host, b: Host, output: str) -> None:
        report = json.loads(output)
        check("error" not in report and report["end"]["sum_sent"]["bytes"] >= self.SIZE, output[-2000:])


class Redis:
    REQUESTS, VALUE = 1000, 1000
    least_bytes = REQUESTS * VALUE // 4

    def server(self, b: Host, port: int) -> list[object]:
        return ["redis-server", "--port", port, "--protected-mode", "no", "--save", ""]

    def client(self, a: Host, address: str, port: int) -> list[object]:
        return ["redis-benchmark", "-h", address, "-p", port, "-c", 2, "-n", self.REQUESTS, "-d", self.VALUE,
                "-t", "set,get", "--csv"]

    def verify(self, a: Host, b: Host, output: str) -> None:
        check_equal(re.findall(r'^"(\w+)","\d', output, re.MULTILINE), ["SET", "GET"], f"the results in {output}")


class Nginx:
    SIZE = 6 * MIB + 1
    least_bytes = SIZE // 4

    def server(self, b: Host, port: int) -> list[object]:
        self.site = b.call(web.make_site, str(port), "limit_rate 2m;", (self.SIZE,))
        return web.nginx(self.site)

    def client(self, a: Host, address: str, port: int) -> list[object]:
        self.copy = f"{a.call(scratch)}/large"
        url = f"http://{address}:{port}/{self.SIZE}"
        return ["curl", "--silent", "--show-error", "--fail", "--output", self.copy, url]

    def verify(self, a: Host, b: Host, output: str) -> None:
        check_equal(a.call(digest, self.copy), b.call(digest, f"{self.site}/{self.SIZE}"), "the file")


@test(needs=APART, seconds=240, tags=["closes-tcp-listener"])
@ksft_variants([KsftNamedVariant("iperf3", Iperf3), KsftNamedVariant("redis", Redis), KsftNamedVariant("nginx", Nginx)])
def under_sdp_run(a: Host, b: Host, kind: type[Iperf3 | Redis | Nginx]) -> None:
    def exchange(port: int, client_options: list[object] | None, server_options: list[object] | None) -> Program:
        pair = kind()
        with serving(b, port, pair.server(b, port), server_options):
            client = a.call(Program, pair.client(a, b.address, port), client_options)
            pair.verify(a, b, client.finish())
        return client

    def moved() -> int:
        return a.sdp_count("tx_bytes") + a.sdp_count("rx_bytes")

    move_at_once(a, b)
    with during("both under sdp-run"):
        client = exchange(PORT, [], [])
        check_equal(set(client.verdicts("connect")), {MAY_MOVE}, "the connects that were logged")
        check(any(way.startswith("over SDP: ") for way in client.verdicts("close")), f"the log: {client.log()}")
        check(moved() >= kind.least_bytes, f"only {moved()} bytes went over SDP")
    before = moved()
    with during("a plain client"):
        exchange(PORT + 1, None, [])
    with during("a plain server"):
        ways = exchange(PORT + 2, [], None).verdicts("close")
        check(ways and all(way.startswith("over TCP: ") for way in ways), f"the ways that were logged: {ways}")
    check_equal(moved(), before, "the bytes over SDP after the plain peers")


@test(needs=["lab", "sdp", "stock kernel"])
def nginx_reloads(a: Host, b: Host) -> None:
    """Each of its two workers has a listener of its own, and a reload calls listen() on those again."""
    def both_workers() -> set[int]:
        def visit() -> bool:
            client = a.call(web.Client, b.address, PORT)
            workers.add(client.get_by_rdma())
            client.close()
            return len(workers) == 2
        workers = set()
        wait_for(visit, "each worker to get a client")
        return workers

    def backlogs() -> list[int]:
        return [listener.backlog for listener in web.listeners(b, PORT)]

    move_at_once(a, b)
    site = b.call(web.make_site, f"{PORT} reuseport backlog=7")
    with serving(b, PORT, web.nginx(site), []) as server:
        old = both_workers()
        check_equal(backlogs(), [7, 7], "the backlogs")
        download = a.call(web.Client, b.address, PORT)
        download.get_by_rdma()
        download.begin_large()

        b.call(web.configure, site, f"{PORT} reuseport backlog=99")
        b.run(f"kill -HUP {server.pid()}")
        web.await_handover(b, PORT, old)
        check_equal(backlogs(), [99, 99], "the backlogs after the reload")
        check(not both_workers() & old, "an old worker still accepts")
        figures(rdma_bytes_after_reload=download.finish_large())


GREETER = """
import select, socket, sys
listeners = [socket.create_server(("::", int(port)), family=socket.AF_INET6, dualstack_ipv6=True)
             for port in sys.argv[1:]]
while True:
    select.select(listeners, [], [])[0][0].accept()[0].close()
"""
# By the time that it closes a connection, that has been shut down both ways, and getpeername() fails.
CALLER = """
import socket, sys
for address, port in zip(sys.argv[1::2], sys.argv[2::2]):
    with socket.create_connection((address, port)) as stream:
        stream.shutdown(socket.SHUT_WR)
        stream.recv(1)
socket.socket(type=socket.SOCK_DGRAM).connect((address, int(port)))
"""


@test(needs=["lab", "sdp"])
def rules_and_log(a: Host, b: Host) -> None:
    rules = f"{a.call(scratch)}/rules"
    a.write(rules, f"\ufeff# The fabric\rsdp {b.address}/24\r\nsdp [{b.address6}/64]:{PORT}")
    expected = {
        (b.address, PORT): MAY_MOVE,
        (b.address6, PORT): MAY_MOVE,
        (b.address6, PORT + 1): "stays on TCP: no `sdp` rule matches",
        (b.address, PORT + 1): f"stays on TCP: the rule `tcp {b.address}:{PORT + 1}` matches",
        (b.address, PORT + 2): MAY_MOVE,
    }
    command = [sys.executable, "-c", GREETER, PORT, PORT + 1, PORT + 2]
    with serving(b, PORT + 2, command, ["--tcp", f":{PORT + 2}-65535"]) as server:
        options = ["--verbose", "--rules", rules, "--tcp", f"{b.address}:{PORT + 1}"]
        client = a.call(Program, [sys.executable, "-c", CALLER, *sum(expected, ())], options)
        output = client.finish()
    check_equal(client.verdicts("connect"), list(expected.values()), "the client's log")
    check_equal(client.log()[0], f"connect {b.address}:{PORT} {MAY_MOVE}", "its first line")
    closes = re.findall(r"^close \S+ with (\S+) over TCP: \w+$", "\n".join(client.log()), re.MULTILINE)
    check_equal(closes, [f"{b.address}:{PORT}", f"[{b.address6}]:{PORT}", f"{b.address}:{PORT + 2}"], "its closes")
    check_equal(re.findall(r"\]: (.*)", output), client.log(), "its standard error")
    by_rule = f"stays on TCP: the rule `tcp :{PORT + 2}-65535` matches"
    check_equal(server.verdicts("listen"), [MAY_MOVE] * 2 + [by_rule], "the server's listeners")
    check_equal(server.verdicts("accept"), [MAY_MOVE] * 4 + [by_rule], "the server's connections")
    check_equal(a.sdp_count("moves"), 0, "moves of short connections")

    move_at_once(a, b)
    with serving(b, PORT + 3, echo_server(b, PORT + 3), []) as server:
        client = check_outcome(a, "rdma", echo_client(a, b, PORT + 3), [])
        for end in client, server:
            (way,) = wait_for(lambda: end.verdicts("close"), "the close to be logged")
            check(re.match(r"over SDP: \d{5,} bytes sent and \d{5,} received", way), way)

    a.write(rules, "sdp :80\ntcp :99999")
    for command, status, complaint in ((f"--rules {rules} true", 125, "rules: line 2: `99999` is not a port"),
                                       ("--sdp 80 true", 2, "as in :80"), ("nonesuch", 127, "cannot run nonesuch"),
                                       (rules, 126, "Permission denied")):
        found, output = a.attempt(f"sdp-run {command}")
        check(found == status and complaint in output, f"sdp-run {command} exited with {found}: {output}")


@test(needs=[*APART, "rxe"])
def timeout_limits_an_offer(a: Host, b: Host) -> None:
    move_at_once(a, b)
    a.sdp_tune(connect_timeout_ms=3_600_000)
    with serving(b, PORT, echo_server(b, PORT), []):
        check_outcome(a, "rdma", echo_client(a, b, PORT), [])
        b.delete_device()
        start = time.monotonic()
        client = check_outcome(a, "no_answer", echo_client(a, b, PORT), ["--timeout", 0.2])
        # The connection manager would give up by itself, but much later.
        check(time.monotonic() - start < 10 * SLOWDOWN, "the offer has waited for longer than --timeout")
    check_equal(client.verdicts("close"), ["over TCP: no_answer"], "the log")


@test(needs=["lab", "sdp"])
def rdsctl_tells_the_way(a: Host, b: Host) -> None:
    def connection() -> dict:
        listed = json.loads(a.run("rdsctl --json conns"))
        return next((it for it in listed if (it["transport"], it["remote"]) == ("sdp-ulp", remote)), {})

    remote = f"{b.address}:4790"
    for family, threshold, way, why in ("unmoved", 1 << 30, "tcp", "short"), ("moved", 0, "rdma", None):
        a.sdp_tune(move_after_bytes=threshold)
        with during(family), serving(b, 4790, ["rdsctl", "bench", "socket", "serve", "--family", family, b.address]):
            client = a.call(Program, ["rdsctl", "bench", "socket", "run", "--family", family, "--round-trip",
                                      "--count", 10_000_000, "--local", a.address, b.address])
            wait_for(lambda: connection().get("way") == way, f"a connection by {way}")
            check_equal(connection()["why"], why, "the reason")
            table = a.run("rdsctl conns")
            check(re.search(rf" {remote} +\S+ +{way} +{why or '-'} ", table), table)
            client.stop()


@test(needs=["lab", "sdp"])
def bench_proves_its_kind(a: Host, b: Host) -> None:
    def bench(family: str, flags: str, options: list[object] | None = None, status: int = 0) -> str:
        command = ["rdsctl", "bench", "socket"]
        with serving(b, 4790, [*command, "serve", "--family", family, b.address], options):
            run = [*command, "run", "--family", family, "--count", 20, *flags.split(), "--local", a.address, b.address]
            return a.call(Program, run, options).finish(status)

    bench("unmoved", "--connect", [])
    check("under sdp-run" in bench("unmoved", "--connect", status=1), "it has measured plain TCP")
    bench("unmoved", "--round-trip")
    move_at_once(a, b)
    check("raise net.sdp.move_after_bytes" in bench("unmoved", "--size 8k", status=1), "it has measured a move")
    bench("moved", "--size 8k")
    check(a.sdp_count("tx_bytes") >= 20 * 8192, "the stream has not gone by RDMA")


@test(needs=APART)
def rdsctl(a: Host, b: Host) -> None:
    def sockets(host: Host) -> list[dict]:
        return [found for found in json.loads(host.run("rdsctl --json conns")) if found["transport"] == "sdp"]

    server = b.call(Program, ["rdsctl", "bench", "socket", "serve", b.address])
    wait_for(lambda: "listening" in server.output(), "the server")
    client = a.call(Program, ["rdsctl", "bench", "socket", "run", "--round-trip", "--count", 10_000_000, b.address])
    wait_for(lambda: a.sdp_count("rx_bytes") > 100, "some round trips")

    (connection,) = sockets(a)
    number = connection["details"]["id"]
    check_equal((connection["remote"], connection["state"]), (f"{b.address}:4790", "established"), "the connection")
    table = b.run("rdsctl conns")
    check(re.search(rf"{b.address}:4790 +- +- +listen +0/\d", table), table)
    check(re.search(rf"{connection['local']} +\d+ +established .* {b.device} ", table), table)
    check("\nsdp: loaded, listeners: 1, connections: 1\n" in b.run("rdsctl status --sdp"), "the status")
    check_equal(json.loads(a.run("rdsctl --json stats sdp_connects")), {"sdp_connects": 1}, "the counter")

    status, output = a.attempt(f"rdsctl reset --sdp {int(number) + 1}")
    check(status == 1 and "no SDP connection" in output, f"resetting a wrong id: {output}")
    a.run(f"rdsctl reset --sdp {number}")
    for program, error in (client, errno.ECONNABORTED), (server, errno.ECONNRESET):
        wait_for(lambda: f"(os error {error})" in program.output(), f"{errno.errorcode[error]} from rdsctl")
        program.stop()
    check("\nsdp_drop_reset_total 1" in a.run("rdsctl stats --prometheus"), "the reset was not counted")

# SPDX-License-Identifier: GPL-2.0
"""Unmodified programs over SDP, and the tools that put them there and watch them."""
import contextlib
import errno
import hashlib
import json
import os
import random
import re
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from lib import system
from lib.checks import PATIENCE, check, check_equal, during, fails_with, wait_for
from lib.host import Host
from lib.ksft import KsftNamedVariant, ksft_pr, ksft_variants
from lib.registry import test
from lib.remote import Remote
from lib.sdp import AF_SDP

APART = ["two guests", "lab", "sdp"]
PORT, QPERF_PORT = 4100, 19765
MIB = 1 << 20
NO_LISTENER = "TCP: the peer has no SDP listener there"
NGINX = """
daemon off; pid {home}/pid; events {{}}
http {{
    access_log off; sendfile on;
    client_body_temp_path {home}/t; proxy_temp_path {home}/t; fastcgi_temp_path {home}/t;
    uwsgi_temp_path {home}/t; scgi_temp_path {home}/t;
    server {{ listen {port}; root {home}; }}
}}
"""


def scratch(host: Host) -> str:
    home = tempfile.mkdtemp()
    # The workers of nginx are not root.
    os.chmod(home, 0o755)
    host.run_afterwards(f"rm -r {home}")
    return home


class Program(Remote):
    """A running command. With `options`, even none, it is under sdp-run."""

    def __init__(self, host: Host, command: list[object], options: list[object] | None = None) -> None:
        home = scratch(host)
        self.log_path, self.output_path = f"{home}/log", f"{home}/output"
        if options is not None:
            command = ["sdp-run", "--log", self.log_path, *options, *command]
        self.command = [str(word) for word in command]
        with open(self.output_path, "wb") as output:
            self.process = subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def output(self) -> str:
        return system.read(self.output_path)

    def log(self) -> list[str]:
        text = system.read(self.log_path) if os.path.exists(self.log_path) else ""
        return re.findall(r"^sdp-run\[\d+\]: (.*)$", text, re.MULTILINE)

    def ways(self, call: str) -> list[str]:
        return [line.partition(" over ")[2] for line in self.log() if line.startswith(call)]

    def listens(self, port: int) -> bool:
        check(self.process.poll() is None, f"{self.command} has ended: {self.output()}")
        if self.command[0] == "sdp-run":
            return any(re.match(rf"listen \S+:{port} ", line) for line in self.log())
        return bool(re.search(rf":{port:04X} 0+:0000 0A", system.read("/proc/net/tcp") + system.read("/proc/net/tcp6")))

    def finish(self) -> str:
        status = self.process.wait(3 * PATIENCE)
        check(status == 0, f"{self.command} exited with {status}: {self.output()[-2000:]} {self.log()}")
        return self.output()

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait(PATIENCE)


@contextlib.contextmanager
def serving(host: Host, port: int, command: list[object], options: list[object] | None = None) -> Iterator[Program]:
    server = host.call(Program, command, options)
    try:
        wait_for(lambda: server.listens(port), f"{command[0]} to listen")
        yield server
    finally:
        server.stop()


def patient(*options: object) -> list[object]:
    """Options with which a slow guest does not pass for one without SDP."""
    return ["--timeout", PATIENCE, *options]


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


class Iperf3:
    least_bytes = 2 * MIB

    def server(self, b: Host, port: int) -> list[object]:
        return ["iperf3", "--server", "--port", port]

    def client(self, a: Host, address: str, port: int) -> list[object]:
        # With --no-delay the server makes its listener anew, while it has a connection on that port.
        return ["iperf3", "--client", address, "--port", port, "--bytes", self.least_bytes, "--no-delay", "--json"]

    def verify(self, a: Host, b: Host, output: str) -> None:
        report = json.loads(output)
        check("error" not in report and report["end"]["sum_sent"]["bytes"] >= self.least_bytes, output[-2000:])


class Redis:
    REQUESTS, VALUE = 100, 1000
    least_bytes = 2 * REQUESTS * VALUE

    def server(self, b: Host, port: int) -> list[object]:
        return ["redis-server", "--port", port, "--protected-mode", "no", "--save", ""]

    def client(self, a: Host, address: str, port: int) -> list[object]:
        return ["redis-benchmark", "-h", address, "-p", port, "-c", 4, "-n", self.REQUESTS, "-d", self.VALUE,
                "-t", "set,get", "--csv"]

    def verify(self, a: Host, b: Host, output: str) -> None:
        check_equal(re.findall(r'^"(\w+)","\d', output, re.MULTILINE), ["SET", "GET"], f"the results in {output}")


def make_site(host: Host, port: int, size: int) -> str:
    home = scratch(host)
    with open(f"{home}/large", "wb") as file:
        file.write(random.Random(port).randbytes(size))
    system.write(f"{home}/nginx.conf", NGINX.format(home=home, port=port))
    return home


def digest(host: Host, path: str) -> tuple[int, str]:
    with open(path, "rb") as file:
        return os.path.getsize(path), hashlib.file_digest(file, "md5").hexdigest()


class Nginx:
    least_bytes = 8 * MIB + 1

    def server(self, b: Host, port: int) -> list[object]:
        self.site = b.call(make_site, port, self.least_bytes)
        return ["nginx", "-e", "stderr", "-c", f"{self.site}/nginx.conf"]

    def client(self, a: Host, address: str, port: int) -> list[object]:
        self.copy = f"{a.call(scratch)}/large"
        return ["curl", "--silent", "--show-error", "--fail", "--output", self.copy, f"http://{address}:{port}/large"]

    def verify(self, a: Host, b: Host, output: str) -> None:
        check_equal(a.call(digest, self.copy), b.call(digest, f"{self.site}/large"), "the file")


@test(needs=APART, seconds=240, tags=["closes-tcp-listener"])
@ksft_variants([KsftNamedVariant("iperf3", Iperf3), KsftNamedVariant("redis", Redis), KsftNamedVariant("nginx", Nginx)])
def under_sdp_run(a: Host, b: Host, kind: type[Iperf3 | Redis | Nginx]) -> None:
    def counts() -> tuple[int, int, int]:
        return a.sdp_count("connects"), b.sdp_count("accepts"), b.sdp_count("tcp_accepts")

    def exchange(port: int, client_options: list[object] | None,
                 server_options: list[object] | None) -> tuple[list[str], list[str]]:
        pair = kind()
        with serving(b, port, pair.server(b, port), server_options) as server:
            client = a.call(Program, pair.client(a, b.address, port), client_options)
            pair.verify(a, b, client.finish())
        return client.ways("connect"), server.ways("accept")

    with during("both under sdp-run"):
        connects, accepts = exchange(PORT, patient(), [])
        check_equal((set(connects), set(accepts)), ({"SDP"}, {"SDP"}), "the ways that were logged")
        check_equal(a.sdp_count("connects"), len(connects), "connects")
        moved = a.sdp_count("tx_bytes") + a.sdp_count("rx_bytes")
        check(moved >= kind.least_bytes, f"only {moved} bytes went over SDP")
    by_sdp = counts()[:2]
    with during("a plain client"):
        _, accepts = exchange(PORT + 1, None, [])
        check_equal(set(accepts), {"TCP: the peer came by TCP"}, "the ways that were logged")
        check(counts()[2] >= len(accepts), "the TCP connections were not counted")
    with during("a plain server"):
        connects, _ = exchange(PORT + 2, patient(), None)
        check_equal(set(connects), {NO_LISTENER}, "the ways that were logged")
    check_equal(counts()[:2], by_sdp, "SDP's connects and accepts after the fallbacks")


def python(function: object, *args: object) -> list[object]:
    """The command that calls a function of this file in a process of its own."""
    name, home = function.__name__, os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return [sys.executable, "-c", f"import sys; sys.path[0] = {home!r}; from {__name__} import {name}; {name}(*{args})"]


def report_family(*ports: int) -> None:
    """Tells each client the family and TCP_NODELAY of its own end."""
    epoll, listeners = select.epoll(), {}
    for port in ports:
        listener = socket.socket(socket.AF_INET6)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("::", port))
        epoll.register(listener, select.EPOLLIN)
        listener.listen()
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listeners[listener.fileno()] = listener
    while True:
        for fd, _ in epoll.poll():
            with listeners[fd].accept()[0] as stream:
                stream.sendall(bytes([family_of(stream), stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)]))
                stream.recv(1)


def family_of(stream: socket.socket) -> int:
    return stream.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN)


def check_report(stream: socket.socket) -> None:
    family, nodelay = stream.recv(2, socket.MSG_WAITALL)
    check_equal(family == AF_SDP, family_of(stream) == AF_SDP, "whether the server's end is SDP")
    check_equal(nodelay, 1, "the option that was set on the listener")


def print_families(*servers: tuple[str, int]) -> None:
    for server in servers:
        with socket.create_connection(server) as stream:
            check_report(stream)
            print("SDP" if family_of(stream) == AF_SDP else "TCP")


def demanding_client(local: str, netdev: str, server: tuple[str, int]) -> None:
    kept = {(socket.IPPROTO_TCP, socket.TCP_NODELAY): 1, (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE): 77,
            (socket.SOL_SOCKET, socket.SO_RCVBUF): 100_000}
    for inheritable in False, True:
        with socket.socket() as stream, select.epoll() as epoll, select.epoll() as left:
            for option, value in kept.items():
                stream.setsockopt(*option, value)
            stream.bind((local, 0))
            stream.setblocking(inheritable)
            stream.set_inheritable(inheritable)
            for each in epoll, left:
                each.register(stream, select.EPOLLOUT)
            epoll.modify(stream, select.EPOLLIN | select.EPOLLET)
            left.unregister(stream)

            def state() -> list[object]:
                return [stream.getsockname(), os.get_blocking(stream.fileno()), stream.get_inheritable(),
                        *(stream.getsockopt(*option) for option in kept)]
            before = state()
            stream.connect(server)
            check_equal((family_of(stream), state()), (AF_SDP, before), "the family and the state")
            check_equal(epoll.poll(PATIENCE), [(stream.fileno(), select.EPOLLIN)], "the events")
            check_equal(left.poll(0), [], "the events of a set that it had left")
            check_report(stream)
            check_equal(stream.connect_ex(server), errno.EISCONN, "a second connect")

            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000)
            check(stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)[0], "no congestion control is named")
            with fails_with(errno.EINVAL):
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, -1)
            with fails_with(errno.ENOPROTOOPT):
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, netdev.encode())
    with socket.socket() as stream:
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, netdev.encode())
        stream.connect(server)
        check_report(stream)
    # This one has the number of the last, and must not inherit its tie to TCP.
    print_families(server)
    with socket.socket(type=socket.SOCK_DGRAM) as datagrams:
        datagrams.connect(server)
    os.unshare(os.CLONE_NEWNET)
    socket.create_server(("", server[1])).close()


@test(needs=APART)
def descriptor_survives(a: Host, b: Host) -> None:
    with serving(b, PORT, python(report_family, PORT), []):
        client = a.call(Program, python(demanding_client, a.address, a.netdev, (b.address, PORT)), patient())
        client.finish()
    check_equal(client.ways(""), ["SDP", "SDP", "TCP: the program has set SO_BINDTODEVICE", "SDP",
                                  "SDP and TCP"], "the log")


@test(needs=APART)
def rules_and_log(a: Host, b: Host) -> None:
    control = os.environ["CONTROL_PEER_ADDR"]
    rules = f"{a.call(scratch)}/rules"
    a.write(rules, f"# The fabric\nsdp {b.address}/24\nsdp [{b.address6}/64]:{PORT}\nsdp {control}")
    expected = {
        (b.address, PORT): "SDP",
        (b.address6, PORT): "SDP",
        (b.address6, PORT + 1): "TCP: no `sdp` rule matches",
        (b.address, PORT + 1): f"TCP: the rule `tcp {b.address}:{PORT + 1}` matches",
        (b.address, PORT + 2): NO_LISTENER,
        (control, PORT): "TCP: the route has no RDMA device",
    }
    command = python(report_family, PORT, PORT + 1, PORT + 2)
    with serving(b, PORT + 2, command, ["--tcp", f":{PORT + 2}-65535"]) as server:
        options = patient("--verbose", "--rules", rules, "--tcp", f"{b.address}:{PORT + 1}")
        client = a.call(Program, python(print_families, *expected), options)
        output = client.finish()
    check_equal(client.ways("connect"), list(expected.values()), "the client's log")
    check_equal(client.log()[0], f"connect {b.address}:{PORT} over SDP", "its first line")
    check_equal(re.findall(r"\]: (.*)", output), client.log(), "its standard error")
    check_equal(re.findall(r"^(SDP|TCP)$", output, re.MULTILINE), [way[:3] for way in expected.values()], "its sockets")
    check_equal(server.ways("listen"), ["SDP and TCP"] * 2 + [f"TCP: the rule `tcp :{PORT + 2}-65535` matches"],
                "the server's listeners")
    by_tcp = "TCP: the peer came by TCP"
    check_equal(server.ways("accept"), ["SDP", "SDP", by_tcp, by_tcp, "TCP: the listener has no SDP", by_tcp],
                "the server's connections")
    check_equal(a.sdp_count("connects"), 2, "connects")

    a.write(rules, "sdp :80\ntcp :99999")
    for command, status, complaint in ((f"--rules {rules} true", 125, "rules: line 2: `99999` is not a port"),
                                       ("--sdp 80 true", 2, "as in :80"), ("nonesuch", 127, "cannot run nonesuch")):
        found, output = a.attempt(f"sdp-run {command}")
        check(found == status and complaint in output, f"sdp-run {command} exited with {found}: {output}")


@test(needs=[*APART, "rxe"])
def silent_peer_is_remembered(a: Host, b: Host) -> None:
    with serving(b, PORT, python(report_family, PORT), []):
        check_equal(a.call(Program, python(print_families, (b.address, PORT)), patient()).finish(), "SDP", "the way")
        b.delete_device()
        client = a.call(Program, python(print_families, (b.address, PORT), (b.address, PORT)), ["--timeout", 0.2])
        client.finish()
    check_equal(client.ways("connect"), ["TCP: the peer did not answer SDP within 200ms",
                                         "TCP: the peer did not answer SDP in the last 60s"], "the log")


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

# SPDX-License-Identifier: GPL-2.0
"""`rdsctl check`, as the owner of a new adapter runs it. Host a is the client."""
import contextlib
import ipaddress
import json
import os
import re
import socket
import subprocess
import tempfile

from lib import adapter, system
from lib.checks import PATIENCE, check, check_equal, during, wait_for
from lib.ksft import KsftNamedVariant, ksft_pr, ksft_variants
from lib.limits import USER
from lib.registry import test
from lib.remote import Remote
from lib.traffic import Traffic, connect
from lib.uapi import KIB, MIB, PAGE

PORT, TOS = 4792, 16
SDP_PARTS = "sdp-sizes", "sdp-zero-copy", "sdp-idle"
PARTS = "connect", "sizes", "bursts", "idle", "rdma-write", "rdma-read", "atomics", "masked-atomics", *SDP_PARTS
# A guest's own is a single letter, which any report has.
HOST_NAME = "/proc/sys/kernel/hostname", "telltale"
LAB = {"ours": "ab", "needs": ["lab"]}


def as_ordinary_user(memlock=8 * MIB):
    return ["prlimit", f"--memlock={memlock}", "setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]


class Server(Remote):
    def __init__(self, host, prefix=(), address="address"):
        host.change(*HOST_NAME)
        command = [*prefix, system.built_file("rdsctl"), "check", "serve", getattr(host, address)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        check(self.process.stdout.readline().startswith("listening on"), "the server did not start")

    def kill(self):
        self.process.kill()
        self.process.wait()


class Run(Remote):
    def __init__(self, host, server, parts=PARTS, prefix=(), address="address"):
        host.change(*HOST_NAME)
        self.directory = tempfile.TemporaryDirectory()
        os.chmod(self.directory.name, 0o777)
        self.file = f"{self.directory.name}/report"
        command = [*prefix, system.built_file("rdsctl"), "--json", "check", "run", server, "--report", self.file,
                   "--local", getattr(host, address), "--idle", "3", "--timeout", str(PATIENCE),
                   "--part", ",".join(parts)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def expect(self, verdicts):
        """Waits for the end, and returns the report."""
        output, errors = self.process.communicate()
        report = system.read(self.file) if os.path.exists(self.file) else ""
        self.directory.cleanup()
        with during(f"a run that said: {errors} {report}"):
            found = {line["part"]: line["verdict"] for line in map(json.loads, output.splitlines())}
            check_equal(found, verdicts, "the verdicts")
            check_equal(self.process.returncode, int("fail" in verdicts.values()), "the exit status")
        return report


def healthy(host, parts):
    unsupported = ["masked-atomics"]
    if not adapter.region_pages(host.link):
        unsupported += ["atomics", "rdma-write", "rdma-read", "sdp-zero-copy"]
    elif not adapter.has_atomics(host.link):
        unsupported += ["atomics"]
    return {part: "unsupported" if part in unsupported else "pass" for part in parts}


def identifiers(host):
    device = f"/sys/class/infiniband/{host.device}"
    guid, gid = system.read(f"{device}/node_guid"), system.read(f"{device}/ports/1/gids/0")
    mac = system.read(f"/sys/class/net/{host.netdev}/address")
    return [host.address, host.address6, host.link_local, host.device, host.netdev, socket.gethostname(),
            guid, guid.replace(":", ""), gid, str(ipaddress.ip_address(gid)), mac, mac.replace(":", "")]


def check_report(a, b, report, *patterns):
    with during(f"the report: {report}"):
        for pattern in patterns:
            check(re.search(pattern, report), f"nothing matches {pattern}")
        for identifier in a.call(identifiers) + b.call(identifiers):
            check(not re.search(rf"\b{re.escape(identifier)}\b", report), f"it has {identifier}")
        found = re.search(r"\b\d+(\.\d+){3}\b|::|\b[0-9a-f]{2,4}:[0-9a-f]{2,4}:", report)
        check(not found, f"it has something like an address: {found}")


def wait_for_wrapping(host, before):
    """The idle part has counted the drops by the time that it sends its bursts."""
    wait_for(lambda: host.count("send_queued") > before + 100, "the bursts before the idle spell")


@test(ours="ab", needs=["lab", "sdp"], seconds=240)
def every_part(a, b):
    for host in a, b:
        # An emulated reader can take longer than the default to arrive.
        host.sdp_tune(zero_copy_wait_ms=5000)
    bystanders = Traffic(a, b, sizes=(64, 5000), pause=0.2)
    drops = a.drops(b.address), b.drops(a.address)
    b.call(Server)
    report = a.call(Run, b.address).expect(healthy(a, PARTS))
    ksft_pr(*report.split("\n\n")[1].splitlines(), sep="\n")
    bystanders.advance()
    bystanders.finish()
    check_equal((a.drops(b.address), b.drops(a.address)), drops, "drops of another connection")
    lends = adapter.region_pages(a.link) * PAGE
    check_equal(a.sdp_count("rx_zero_copy_bytes") > MIB, lends > 0, "much was sent without a copy")
    facts = re.escape(f"kernel: {os.uname().release}"), "rds_rdma: rust", r"rdma_ulp=\d", "link_layer: Ethernet"
    both_hosts = [rf"(?s){fact}.*The server.*{fact}" for fact in facts]
    largest = [rf"rdma-read +pass .* up to {MIB} bytes"] if lends >= MIB else []
    check_report(a, b, report, rf"sizes +pass .* up to {MIB} bytes\n", *largest, *both_hosts)


@test(ours="ab", needs=["lab", "regions"])
def ordinary_user_without_sdp(a, b):
    """With limits that rule out the largest messages and regions, and between two guests over IPv6."""
    address = "address6" if "ROLE" in os.environ else "address"
    a.change("/proc/sys/net/core/wmem_max", 64 * KIB)
    b.call(Server, as_ordinary_user(128 * KIB), address)
    parts = "sizes", "rdma-write", "atomics"
    run = a.call(Run, getattr(b, address), parts + SDP_PARTS, as_ordinary_user(128 * KIB), address)
    report = run.expect(healthy(a, parts) | dict.fromkeys(SDP_PARTS, "unsupported"))
    check_report(a, b, report, "up to 65536 bytes; larger ones are unsupported", "up to 69633 bytes; .* unsupported",
                 "debugfs cannot be read", "sdp is not loaded")


@test(**LAB)
@ksft_variants([KsftNamedVariant("root", []), KsftNamedVariant("user", as_ordinary_user())])
def drop_is_noticed_by(a, b, prefix):
    b.call(Server, prefix)
    before = a.count("send_queued")
    run = a.call(Run, b.address, ["idle", "atomics"], prefix)
    wait_for_wrapping(a, before)
    a.reset(f"{a.address} {b.address} {TOS}")
    report = run.expect(healthy(a, ["atomics"]) | {"idle": "fail"})
    logged = [] if prefix else ["client's kernel log: dropped: reset"]
    check_report(a, b, report, "connection was dropped", "client's connection: .*last_drop=reset", *logged)


@test(ours="ab", needs=["lab", "test build", "regions"])
def failed_registration(a, b):
    b.call(Server)
    # On siw, connecting registers memory too.
    connect(a, b, tos=TOS)
    a.inject("register 1 1000000")
    run = a.call(Run, b.address, ["connect", "rdma-read"])
    check_report(a, b, run.expect({"connect": "pass", "rdma-read": "fail"}), r"cannot register memory: .*os error 12")
    a.disarm()
    a.call(Run, b.address, ["atomics"]).expect(healthy(a, ["atomics"]))


@test(**LAB)
def server_is_killed(a, b):
    server = b.call(Server)
    sent = [b.count("send_queued")]
    run = a.call(Run, b.address, ["idle", "rdma-read"])

    def is_silent():
        # Killed in a burst, it would leave the client to wait out the part's time limit.
        sent.append(b.count("send_queued"))
        return sent[-1] > sent[0] + 1200 and len(set(sent[-8:])) == 1
    wait_for(is_silent, "the idle spell")
    server.kill()
    check_report(a, b, run.expect({"idle": "fail", "rdma-read": "fail"}), "the server is lost", "The server\n")


def converse(host, server, *lines):
    """Returns the server's lines."""
    with socket.create_connection((server, PORT), PATIENCE, (host.address, 0)) as sock:
        sock.sendall(b"".join(line + b"\n" for line in lines))
        received = b""
        with contextlib.suppress(ConnectionResetError):
            while more := sock.recv(64 * KIB):
                received += more
    return received.decode().splitlines()


@test(**LAB)
def bad_input(a, b):
    def refused(status, complaint, words):
        found, output = a.attempt([system.built_file("rdsctl"), "check", *words.split()])
        check(found == status and complaint in output, f"{words} exited with {found}: {output}")
    run = f"run --local {a.address} {b.address}"
    refused(1, "is `rdsctl check serve` running", run)
    refused(1, "cannot listen", f"serve {a.absent_neighbour()}")
    refused(2, "not a time from 3s", f"{run} --idle 1")
    b.call(Server)
    refused(1, f"the server has --tos {TOS}", f"{run} --tos 0")
    refused(1, "cannot write", f"{run} --report /proc/none/report")

    for stranger in b"GET / HTTP/1.0", b"rdsctl check 99":
        check_equal(a.call(converse, b.address, stranger), ["rdsctl check 1"], "the answer to a stranger")
    huge = 1 << 62
    steps = ["Open", {"Send": {"first": 0, "count": 1, "size": huge}}, {"Lend": {"offset": huge, "len": 8}},
             {"Fill": {"span": {"offset": 0, "len": huge}, "number": 0, "content": "Source"}}]
    requests = [{"tos": TOS, "part_ms": 1000}, *({"Step": {"step": step, "limit_ms": 1000}} for step in steps), "?"]
    answers = a.call(converse, b.address, b"rdsctl check 1", *(json.dumps(one).encode() for one in requests))
    check_equal([next(iter(json.loads(line))) for line in answers[1:]], ["Ok"] * 2 + ["Err"] * 3, "the answers")
    a.call(Run, b.address, ["connect"]).expect({"connect": "pass"})

# SPDX-License-Identifier: GPL-2.0
"""CPython's own tests of TCP give the same results under sdp-run as without it."""
import json
import sys

from lib import system
from lib.checks import check, figures
from lib.host import Host
from lib.ksft import KsftNamedVariant, ksft_pr, ksft_variants
from lib.moving import move_at_once
from lib.programs import Program, scratch
from lib.registry import test

SECONDS = 1200
SOCKET = """
    BasicTCPTest BasicTCPTest2 SendmsgTCPTest RecvmsgTCPTest RecvmsgIntoTCPTest InterruptedSendTimeoutTest TCPCloserTest
    NonBlockingTCPTests FileObjectClassTestCase UnbufferedFileObjectClassTestCase LineBufferedFileObjectClassTestCase
    SmallBufferedFileObjectClassTestCase UnicodeReadFileObjectClassTestCase UnicodeWriteFileObjectClassTestCase
    UnicodeReadWriteFileObjectClassTestCase NetworkConnectionNoServer NetworkConnectionAttributesTest
    NetworkConnectionBehaviourTest TCPTimeoutTest BufferIOTest ContextManagersTest InheritanceTest NonblockConstantTest
    SendfileUsingSendTest SendfileUsingSendfileTest CreateServerTest CreateServerFunctionalTest
"""
SSL = "SimpleBackgroundTests ThreadedTests TestPostHandshakeAuth TestPreHandshakeClose"
ASYNCIO = """
    test_events.EPollEventLoopTests test_sendfile.EPollEventLoopTests test_sock_lowlevel.EPollEventLoopTests
    test_streams test_server test_buffered_proto test_sslproto.SelectorStartTLSTests test_ssl
"""
NOT_TCP = "(?i)unix|subprocess|pipe|pty|datagram|signal|executor|proactor"
# Its server's thread may close the client's socket before the client has used it, on plain TCP too.
RACY = "testSourceAddress"


@test(needs=["sdp", "one guest"], seconds=SECONDS)
@ksft_variants([
    KsftNamedVariant("epoll", "test_epoll", "TestEPoll", 1),
    KsftNamedVariant("socket", "test_socket", SOCKET, 40),
    KsftNamedVariant("ssl", "test_ssl", SSL, 40),
    KsftNamedVariant("asyncio", "test_asyncio", ASYNCIO, 35),
])
def same_results(a: Host, b: Host, module: str, parts: str, least_moved: int) -> None:
    def start(options: list[object] | None) -> tuple[Program, str]:
        home = a.call(scratch)
        command = [sys.executable, system.built_file("unittests.py"), f"{home}/report", f"{NOT_TCP}|{RACY}",
                   *(f"test.{module}.{part}" for part in parts.split())]
        return a.call(Program, command, options, ("env", "--chdir", home)), f"{home}/report"

    def report(program: Program, path: str) -> dict[str, list]:
        program.finish(seconds=SECONDS)
        return json.loads(a.read(path))

    move_at_once(a)
    # The tests' certificates are for this name.
    a.change("/etc/hosts", f"{b.address} localhost")
    runs = start(None), start([])
    plain, ours = (report(*run) for run in runs)

    outcomes = {name: [run.get(name, ["absent"])[0] for run in (plain, ours)] for name in plain | ours}
    for name, (on_tcp, on_sdp) in outcomes.items():
        if on_tcp != on_sdp or on_tcp == "failed":
            ksft_pr(f"{name}: {on_tcp} on TCP, {on_sdp} under sdp-run",
                    *(run[name][1][-1500:] for run in (plain, ours) if name in run), sep="\n")
    differing = [name for name, (on_tcp, on_sdp) in outcomes.items() if on_tcp != on_sdp]
    passed, skipped, failed = (list(outcomes.values()).count([word] * 2) for word in ("passed", "skipped", "failed"))
    moved = sum(count > 0 for _, _, count in ours.values())
    figures(cases=len(outcomes), passed=passed, skipped=skipped, failed_on_both=failed, differing=len(differing),
            cases_with_rdma_bytes=moved, moved_ends=a.sdp_count("moves"), rdma_bytes=a.sdp_count("rx_bytes"))
    check(not differing, f"these differ from TCP: {differing}")
    check(failed <= len(outcomes) // 50, f"{failed} cases fail on TCP too, and so show nothing")
    check(moved >= least_moved, f"only {moved} cases had bytes go by RDMA")

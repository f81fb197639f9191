# SPDX-License-Identifier: GPL-2.0
"""Programs that were not written for these tests: the kernel's own test, qperf, and the samples."""
import os
import re

from lib import adapter, info, system, uapi
from lib.checks import PATIENCE, check, wait_for
from lib.ksft import KsftNamedVariant, ksft_pr, ksft_variants
from lib.registry import test
from lib.traffic import connect

APART = ["two guests", "lab"]
QPERF_PORT = 19765


@test(needs=["one guest", "lab", "rxe"], seconds=600)
def kernel_selftest(a):
    before = a.count("ib_rx_cq_event")
    output = a.run(["python3", f"{os.environ['KSRC']}/tools/testing/selftests/net/rds/test.py", "-T", "rdma"])
    check("\nok 1 rds selftest rdma\n" in output and "SKIP" not in output, f"it printed: {output[-1000:]}")
    check(a.count("ib_rx_cq_event") > before, "its traffic did not go through this transport")


def serve(host, command):
    return system.run(command)


def listening(host, port):
    return any(f":{port:04X} " in host.read(f"/proc/net/{table}") for table in ("tcp", "tcp6"))


@test(needs=APART)
def qperf(a, b):
    b.start(serve, ["env", f"LD_PRELOAD={system.built_file('listen_early.so')}", "qperf"])
    wait_for(lambda: b.call(listening, QPERF_PORT), "the qperf server")
    before = b.count("ib_rx_cq_event")
    output = a.run(f"qperf {b.address} --time 1 --timeout {PATIENCE} rds_lat rds_bw")
    results = dict(re.findall(r"(latency|bw)\s+=\s+([\d.]+ \S+)", output))
    check(len(results) == 2 and all(float(value.split()[0]) > 0 for value in results.values()), f"qperf: {output}")
    check(b.count("ib_rx_cq_event") > before + 10, "qperf's traffic did not go through this transport")
    ksft_pr(f"qperf: {results}")


def is_bound(host, port):
    return any(record[12:14] == port.to_bytes(2, "big") for record in info.records(uapi.INFO_SOCKETS))


@test(needs=["lab"])
@ksft_variants([
    KsftNamedVariant("messages", "rds_echo", "messages echoed"),
    KsftNamedVariant("rdma", "rds_transfer", "bytes verified"),
])
def user_sample(a, b, program, verdict):
    if program == "rds_transfer":
        adapter.skip_unless_lendable(0, 256 * uapi.KIB)
    # The C module would register memory on a connection that an earlier test left stale.
    connect(a, b)
    server = b.start(serve, [system.built_file(program), b.address, 4000])
    wait_for(lambda: server.done_so_far() or b.call(is_bound, 4000), "the server to bind")
    output = a.run([system.built_file(program), a.address, b.address, 4000])
    check(verdict in output, f"the client printed: {output}")
    server.result(PATIENCE)

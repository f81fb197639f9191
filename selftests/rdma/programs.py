# SPDX-License-Identifier: GPL-2.0
"""The sample modules of the RDMA layer."""
from lib import adapter
from lib.checks import check, rounds
from lib.kernel_log import KernelLog
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.registry import test

APART = ["two guests", "lab"]


def run_kernel_client(host, command):
    log = KernelLog()
    host.run(command)
    return "\n".join(line for _, line in log.take())


@test(ours="ab", needs=APART)
@ksft_variants([
    KsftNamedVariant("pingpong", "rdma_pingpong", "round trips"),
    KsftNamedVariant("readwrite", "rdma_readwrite", "rounds"),
])
def kernel_sample(a, b, name, unit):
    if name == "rdma_readwrite":
        adapter.skip_unless_lendable(0, 1)
    count = rounds(100)
    for host in a, b:
        host.run_afterwards(f"rmmod {name}")
    client = f"modprobe {name} address={a.address} peer={b.address} port=47910 rounds={count}"
    check(a.attempt(client)[0] != 0, "the client succeeded with no server")
    b.run(f"modprobe {name} address={b.address} port=47910")
    logged = a.call(run_kernel_client, client)
    check(f"{name}: {count} {unit} verified" in logged, f"the client logged: {logged}")


@test(ours="ab", needs=["one guest", "lab", "rxe"])
def floor_sample(a, b):
    command = f"modprobe rdma_floor address={a.address} peer={b.address} count=50"
    for flags in "size=64", "size=5000 round_trip=1", "size=65536":
        logged = a.call(run_kernel_client, f"{command} {flags}")
        a.run("rmmod rdma_floor")
        check("rdma_floor: 50 messages in" in logged, f"with {flags} it logged: {logged}")
    for flags in "size=0", "size=40000", "count=0":
        check(a.attempt(f"{command} {flags}")[0] != 0, f"it took {flags}")

# SPDX-License-Identifier: GPL-2.0
"""Sysctls, parameters, counters and info structures: the C module's, with the same meaning."""
import errno
import ipaddress

from lib import adapter, uapi
from lib.checks import check, check_equal, during, fails_with, figures, wait_for
from lib.module import PARAMETERS, SYSCTLS
from lib.operations import Target
from lib.registry import test
from lib.traffic import Flow, connect, exchange, ping_pong, wait_for_older_connections
from lib.uapi import KIB

BESIDE_C = {"ours": "a only"}
EDGES = (-1, 0, 1, 2, 64, 65, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**64 - 1, 2**64, "0x10", "words", "")


def check_includes(ours, theirs, what):
    check(theirs, f"the C module shows no {what}")
    check_equal({name: ours.get(name) for name in theirs}, theirs, what)
    figures(**{f"{what}_compared": len(theirs)})


@test(**BESIDE_C)
def same_names_and_modes(a, b):
    check_includes(a.modes(SYSCTLS), b.modes(SYSCTLS), "sysctls")
    # Root can write ours.
    readable = {name: mode & ~0o200 for name, mode in a.modes(PARAMETERS).items()}
    check_includes(readable, b.modes(PARAMETERS), "parameters")
    check_includes(*(dict.fromkeys(host.counters(), True) for host in (a, b)), "counters")


def try_edges(host, path):
    """What each write gives: the value read back, or the error."""
    original, outcomes = host.read(path), {}
    for value in EDGES:
        try:
            host.write(path, value)
            outcomes[value] = host.read(path) if value != "" else "accepted"
        except OSError as error:
            outcomes[value] = errno.errorcode[error.errno]
        host.write(path, original)
    return outcomes


@test(**BESIDE_C)
def same_ranges(a, b):
    # With no device there is no connection to pick up an absurd ring size meanwhile.
    a.delete_device()
    for name in b.modes(SYSCTLS):
        ours, theirs = (host.call(try_edges, f"{SYSCTLS}/{name}") for host in (a, b))
        check_equal({value: found for value, found in ours.items() if found != theirs[value]}, {},
                    f"writes to {name} that differ from the C module's {theirs}")


@test(ours="ab", needs=["two guests", "lab"])
def configuration_files(a, b):
    """Files as an operator wrote them for the C module."""
    parameters = {"rds_ib_mr_1m_pool_size": "17", "rds_ib_mr_8k_pool_size": "33", "rds_ib_retry_count": "3"}
    sysctls = {"max_send_wr": "40", "max_recv_wr": "48", "max_unsignaled_wr": "4", "max_recv_allocation": "9000",
               "flow_control": "1"}
    modprobe, sysctl = "/etc/modprobe.d/rds-selftest.conf", "/tmp/rds-selftest.conf"
    a.run_afterwards(f"rm -f {modprobe} {sysctl}")
    a.write(modprobe, "options rds_rdma " + " ".join(f"{name}={value}" for name, value in parameters.items()))
    a.write(sysctl, "\n".join(f"net.rds.ib.{name} = {value}" for name, value in sysctls.items()))
    a.unload()
    a.load()
    a.run(f"sysctl -p {sysctl}")
    for directory, values in (PARAMETERS, parameters), (SYSCTLS, sysctls):
        check_equal({name: a.read(f"{directory}/{name}") for name in values}, values, directory)
    exchange(*connect(a, b))
    check_equal(a.ib_connection(b.address).mr_max, 17, "rdma_mr_max")


@test(ours="a")
def bad_parameters(a):
    a.unload()
    for word in "poll_mode=never", "rds_ib_retry_count=many", "max_peer_connections=-1", "force_read_registration=7":
        with during(word):
            check(a.attempt(f"modprobe rds_rdma {word}")[0] != 0, "the module loaded")
    a.load(rds_ib_retry_count=1000)
    ping_pong(a.socket(), a.socket())
    with fails_with(errno.EACCES):
        a.write(f"{PARAMETERS}/poll_mode", "workqueue")
    for text in "", "many", "-1", "1 2", 2**32:
        with during(f"writing {text!r}"), fails_with(errno.EINVAL, errno.ERANGE):
            a.write(f"{PARAMETERS}/max_peer_connections", text)
    check_equal(a.read(f"{PARAMETERS}/max_peer_connections"), "4096", "the limit")


@test(ours="a", needs=["regions"])
def pool_size_changes_while_loaded(a):
    sock, buffer, size = a.socket(), a.buffer(4 * KIB), f"{PARAMETERS}/rds_ib_mr_8k_pool_size"
    cookies = [sock.get_mr(buffer.address, 4 * KIB) for _ in range(3)]
    a.write(size, 2)
    sock.free_mr(cookies.pop())
    with fails_with(errno.EAGAIN):
        sock.get_mr(buffer.address, 4 * KIB)
    a.write(size, 3)
    sock.get_mr(buffer.address, 4 * KIB)


@test(ours="a")
def ring_sizes_take_effect(a, b):
    for send, receive in (20, 24), (2**32 - 1, 2**32 - 1):
        with during(f"rings of {send} and {receive}"):
            a.tune(max_send_wr=send, max_recv_wr=receive, max_recv_allocation=4096)
            exchange(*connect(a, b))
            found = a.ib_connection(b.address)
            if send == 20:
                check_equal((found.max_send_wr, found.max_recv_wr), (send, receive), "ring sizes")
            check(0 < found.max_send_wr <= 1 << 20 and 0 < found.max_recv_wr <= 1 << 20, f"beyond the device: {found}")


@test(ours="a", needs=["two guests"])
def unsignalled_batches(a, b):
    count, completions = 192, {}
    for batch in 1, 64:
        a.tune(max_unsignaled_wr=batch, extensions=0)
        ends = connect(a, b)
        before = a.count("ib_tx_cq_event")
        Flow(*ends, [64], count).finish()
        completions[batch] = a.count("ib_tx_cq_event") - before
    figures(messages=count, completions_at_1=completions[1], completions_at_64=completions[64])
    # The C module, too, leaves that many unsignaled between two signaled requests.
    check(completions[1] >= count // 2 > completions[64], f"completions by max_unsignaled_wr: {completions}")


def check_info_record(host, found, local, remote):
    check_equal((found.local, found.remote, found.padding), (local, remote, bytes(2)), "addresses and padding")
    check(min(found.max_send_wr, found.max_recv_wr, found.max_send_sge, found.mr_max) > 0, f"{found}")
    check_equal(found.mr_size > 0, adapter.region_pages(host.link) > 0, "a region has pages")
    check(found.cache_allocs < 1 << 31, f"{found}")
    if host.link == "rxe":
        gids = [ipaddress.ip_address(address if ":" in address else f"::ffff:{address}").packed
                for address in (local, remote)]
        check_equal([found.local_gid, found.remote_gid], gids, "GIDs")


@test(ours="a", adds_connections=True)
def info_of_connections_that_are_up(a, b):
    connect(a, b, tos=19)
    connect(a, b, address="address6")
    wait_for_older_connections(a, b)
    four, six = (a.ib_connections(option) for option in (uapi.INFO_IB_CONNECTIONS, uapi.INFO6_IB_CONNECTIONS))
    (found,) = (found for found in four if (found.remote, found.tos) == (b.address, 19))
    check_info_record(a, found, a.address, b.address)
    check_equal(a.ib_connection(b.address, 19)[:-1], found[:-1], "the IPv4 connection in the IPv6 list")
    check_info_record(a, a.ib_connection(b.address6), a.address6, b.address6)
    check_equal(len(six), len(a.connections()), "records in the IPv6 list")
    check_equal(len(four), sum("." in found.local for found in six), "records in the IPv4 list")


@test(adds_connections=True, **BESIDE_C)
def info_agrees_with_c(a, b):
    connect(a, b, tos=19)
    ours, theirs = a.ib_connection(b.address, 19), b.ib_connection(a.address, 19)
    check_equal((ours.local_gid, ours.remote_gid, ours.sl, ours.mr_size, ours.mr_max),
                (theirs.remote_gid, theirs.local_gid, theirs.sl, theirs.mr_size, theirs.mr_max), "GIDs, SL and pool")


def watch_attempts(host, remote):
    """Reads both lists while the connection is down and while it is connecting."""
    seen = set()

    def look():
        seen.update(found.flags & uapi.CONNECTING for found in host.connections(remote))
        for option in uapi.INFO_IB_CONNECTIONS, uapi.INFO6_IB_CONNECTIONS:
            (found,) = (found for found in host.ib_connections(option) if found.remote == remote)
            check_equal(found[2:], (bytes(16), bytes(16), 0, 0, 0, 0, 0, 7, 0, bytes(2), 0), "the record")
        if uapi.CONNECTING in seen:
            host.reset()
        return len(seen) == 2
    wait_for(look, "the connection to be seen both down and connecting")


@test(ours="a", needs=["two guests"])
def info_of_connections_that_are_not(a):
    absent = a.absent_neighbour()
    a.socket(tos=7).send((absent, 9), b"waits")
    a.call(watch_attempts, absent)


@test(ours="ab", needs=["two guests"])
def counters_count(a, b):
    def moved(host, names, action):
        before = host.counters()
        action()
        after = host.counters()
        check_equal([name for name in names if after[name] <= before[name]], [], f"counters of {host.role} that stood")

    a.tune(max_send_wr=8)
    ends = a.socket(), b.socket()
    moved(a, ["ib_evt_handler_call", "ib_tasklet_call", "ib_tx_cq_event", "ib_rx_cq_event", "ib_tx_ring_full",
              "ib_rx_refill_from_cq", "ib_rx_refill_from_thread", "ib_rx_total_frags", "ib_rx_total_incs"],
          lambda: exchange(*ends, [256 * KIB, 100], 24))
    moved(a, ["recv_ack_required"], lambda: exchange(ends[0], b.socket(send_buffer=8 * KIB), [8 * KIB], 2))
    moved(a, ["ib_ack_send_piggybacked"], lambda: exchange(*ends, count=120))
    target = Target(b, a, 64 * KIB)

    def register_twice(length):
        for seed in range(2):
            target.register(0, length)
            target.round_trip(length, seed)
            target.owner.free_mr(target.cookie, uapi.INVALIDATE)
            target.owner.free_mr(0)
    for pool, length in ("8k", 8 * KIB), ("1m", 64 * KIB):
        moved(a, [f"ib_rdma_mr_{pool}_{what}" for what in ("alloc", "used", "pool_flush")],
              lambda: register_twice(length))
    moved(b, ["send_rdma_bytes"], lambda: register_twice(KIB))

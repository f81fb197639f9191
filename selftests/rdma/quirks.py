# SPDX-License-Identifier: GPL-2.0
"""With a quirk turned off, rxe and siw run the code that other drivers get."""
import errno

from lib import relay, stream_traffic, system, traffic, undo
from lib.checks import PATIENCE, check, check_equal, fails_with, wait_for
from lib.host import Host
from lib.module import LAYER_DEBUGFS
from lib.operations import Target
from lib.rds_socket import Socket
from lib.registry import test
from lib.uapi import FENCE, KIB, READ

QUIRKS = f"{LAYER_DEBUGFS}/quirks"
TRACEFS = "/sys/kernel/tracing"
CONNECT_THREAD = "rdma_ulp_conn"


def turn_on_afterwards(host: Host) -> None:
    undo.later(system.write, QUIRKS, "on")


def turn_off(host: Host, *names: str) -> None:
    host.call(turn_on_afterwards)
    host.write(QUIRKS, "off " + " ".join(names))


def turned_off(host: Host) -> list[str]:
    return [line.split()[0] for line in host.read(QUIRKS).splitlines() if line.endswith(" off")]


def trace_exits(host: Host) -> None:
    """Starts again from an empty trace."""
    system.mount_once("tracefs", TRACEFS)
    with open(f"{TRACEFS}/trace", "w"):
        host.change(f"{TRACEFS}/events/sched/sched_process_exit/enable", 1)


def connect_threads(host: Host) -> int:
    return int(host.read(f"{TRACEFS}/trace").count(f"comm={CONNECT_THREAD} "))


@test(ours="a", needs=["test build"])
def switch(a: Host) -> None:
    check_equal(turned_off(a), [], "quirks that are off at first")
    turn_off(a, "blocking_connect", "accept_misses_data")
    for bad in "off", "off blocking_connect unknown", "on blocking_connect", "blocking_connect":
        with fails_with(errno.EINVAL):
            a.write(QUIRKS, bad)
    check_equal(turned_off(a), ["accept_misses_data", "blocking_connect"], "quirks that are off")
    a.write(QUIRKS, "on")
    check_equal(turned_off(a), [], "quirks that are off at last")


@test(ours="ab", needs=["sdp", "siw", "test build", "stock kernel", "own driver id"])
def connect_without_a_thread(a: Host, b: Host) -> None:
    a.call(trace_exits)
    stream_traffic.ping_pong(*stream_traffic.connect(a, b))
    wait_for(lambda: connect_threads(a), "siw's connect thread to show in the trace")
    for host in a, b:
        turn_off(host, "blocking_connect", "listener_close_races")
    before = connect_threads(a)
    listener = stream_traffic.listen(b)
    name = listener.getsockname()
    stream_traffic.ping_pong(*stream_traffic.join(a, listener))
    traffic.exchange(*traffic.connect(a, b))
    listener.close()
    wait_for(lambda: ":18635" not in b.run("ss -Htln"), "the unused listener to close")
    with fails_with(errno.ECONNREFUSED):
        a.stream().connect_to(name)
    check_equal(connect_threads(a), before, "connect threads")


@test(ours="ab", needs=["siw", "test build"])
def fence_on_iwarp(a: Host, b: Host) -> None:
    """Only one end reads, so siw cannot deadlock."""
    turn_off(a, "fence_blocks_read_responses")
    target = Target(a, b, 512 * KIB)
    target.register()
    target.remote.fill(0, 512 * KIB, 7)
    target.transfer(READ | FENCE, [(0, 512 * KIB)])
    target.local.expect((0, 512 * KIB, 7))
    target.round_trip(512 * KIB, 8)


@test(ours="ab", needs=["two guests", "relay", "rxe", "test build", "plain drivers"])
def rxe_still_repeats_reg_mr(a: Host, b: Host) -> None:
    """When this fails, rxe has been mended and the quirk can go."""
    check_equal(turned_off(a) + turned_off(b), [], "quirks that an earlier test has left off")
    turn_off(b, "retry_repeats_reg_mr")
    target = Target(a, b, 8 * KIB)
    check_equal(b.count("ib_drop_"), 0, "drops at first")
    relay.impair(outage=1)
    target.owner.send(target.user.name, b"lost")
    lending = target.owner.start(Socket.send_mapping, target.user.name, target.remote.address, 8 * KIB)
    wait_for(lambda: b.count("ib_drop_"), "the connection to be dropped")
    relay.heal()
    check(b.count("ib_drop_completion_error") or b.count("ib_drop_queue_error"), "the drop was not for a failed QP")
    target.user.expect(b"lost")
    check_equal(target.user.expect(b"").cookie, lending.result(PATIENCE), "the cookie that arrived")

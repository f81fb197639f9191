# SPDX-License-Identifier: GPL-2.0
"""An address that does not answer costs little, delays no other, and is dialled only while something waits."""
import time

from lib import wire
from lib.checks import PATIENCE, SLOW_KERNEL, check, check_equal, figures, rounds, wait_for
from lib.dut import Dut
from lib.host import Host
from lib.limits import USER, as_user, kernel_memory
from lib.rds_socket import Socket
from lib.registry import test
from lib.traffic import connect, ping_pong
from lib.uapi import KIB

NETWORK = "198.19"
# Longer than the core's greatest pause between two attempts.
QUIET_SECONDS = 2
# How long a connection that has been up is dialled with nothing to send.
REDIAL_SECONDS = 30


def add_blackhole_route(a: Host) -> None:
    """Through a gateway, so that addresses resolve and only the connect request goes unanswered."""
    gateway = a.absent_neighbour()
    a.run_afterwards(f"ip neighbour delete {gateway} dev {a.netdev}")
    a.run(f"ip neighbour replace {gateway} lladdr 02:00:00:00:00:77 dev {a.netdev}")
    a.run_afterwards(f"ip route delete {NETWORK}.0.0/16")
    a.run(f"ip route add {NETWORK}.0.0/16 via {gateway} dev {a.netdev} onlink")


def send_to_blackhole(a: Host, count: int) -> Socket:
    sock = a.socket()
    with as_user(USER):
        for number in range(count):
            sock.send((f"{NETWORK}.{number // 250}.{number % 250 + 1}", 9), b"x")
    return sock


def wait_for_attempts_to_end(a: Host, remote: str, seconds: float = PATIENCE) -> None:
    def lines() -> list[tuple[str, int]]:
        chosen = (line for line in a.debugfs_connections() if line["remote"].startswith(remote))
        return [(line["state"], int(line["drops"]) + int(line["failed_attempts"])) for line in chosen]

    def is_quiet() -> bool:
        before = lines()
        check(before, f"there is no connection to {remote}")
        time.sleep(QUIET_SECONDS)
        return lines() == before and all(state == "down" and ended for state, ended in before)
    wait_for(is_quiet, "the attempts to end", seconds)


def memory_of(_host: Host) -> int:
    return kernel_memory()


@test(ours="ab", seconds=180, adds_connections=True)
def hold_little_and_delay_nobody(a: Host, b: Host) -> None:
    count = rounds(200)
    add_blackhole_route(a)
    before = a.call(memory_of)
    sock = a.call(send_to_blackhole, count)
    wait_for(lambda: a.count("ib_drop_connect_timeout") >= count, "a first round of attempts")
    time.sleep(QUIET_SECONDS)
    dialled = (a.call(memory_of) - before) / count
    for tos in range(8):
        ping_pong(*connect(a, b, tos=tos))
    reasons = {line["last_failed_attempt"] for line in a.debugfs_connections() if line["remote"] == b.address}
    check("connect_timeout" not in reasons, "a peer that is there had to wait behind those that are not")
    with_peer = a.call(memory_of)
    sock.close()
    wait_for_attempts_to_end(a, NETWORK)
    left = dialled + (a.call(memory_of) - with_peer) / count
    figures(kib_while_dialled=dialled / KIB, kib_afterwards=left / KIB)
    # KASAN's quarantine keeps what has been freed.
    check(max(dialled, left) <= 64 * KIB or SLOW_KERNEL, f"an address holds {dialled:.0f} and then {left:.0f} bytes")
    check(a.count("ib_connect_probes") >= count / 2, "the addresses were not probed")


@test(ours="ab", needs=["two guests"])
def message_queued_after_the_attempts_have_ended(a: Host, b: Host) -> None:
    """The core asks for a connect before it waits for room in the send buffer, and not again afterwards."""
    b.unload()
    sock, nowhere = a.socket(send_buffer=4 * KIB), (a.absent_neighbour(), 9)
    sock.send(nowhere, bytes(4 * KIB))
    sending = sock.start(Socket.send, (b.address, 4000), b"late")
    wait_for(lambda: a.connections(b.address), "the connection to be made")
    wait_for_attempts_to_end(a, b.address)
    check(sending.running(), "the send did not wait")
    b.load()
    sink = b.socket(port=4000)
    sock.cancel(nowhere)
    sink.expect(b"late")


@test(ours="ab", needs=["two guests", "rxe"], seconds=180)
def pongs_do_not_wait_for_a_peer_that_has_gone(a: Host, b: Host) -> None:
    dut = Dut(a, b)
    link = dut.peer.connect()
    link.send_message(0, b"", flags=wire.ACK_REQUIRED)
    check_equal(link.next_message()[0].sport, 0, "the port of the pong")
    link.close()
    wait_for_attempts_to_end(a, b.address, REDIAL_SECONDS + PATIENCE)
    check_equal(a.debugfs_connection(b.address)["memory"], "0", "the memory of the connection")
    dut.check_delivery(dut.peer.connect())

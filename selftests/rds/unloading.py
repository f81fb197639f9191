# SPDX-License-Identifier: GPL-2.0
"""Removing and reloading the module, with the peer none the wiser."""
import contextlib
import errno
import glob
import os
import socket
import struct
import time

from lib import module, sdp, system, uapi
from lib.checks import PATIENCE, check, during, fails_with, figures, rounds, wait_for
from lib.registry import test
from lib.remote import Job
from lib.traffic import Traffic, connect, exchange, ping_pong
from lib.uapi import KIB

FIN_WAIT1 = "04"


def keep_writing(sock, to):
    """Sends to a port that nobody reads, whether or not the connection is up."""
    job = Job.current()
    sock.set_patience(1)
    while not job.stopping.is_set():
        try:
            sock.send(to, bytes(1 + job.progress * 7001 % 30000))
            job.progress += 1
        except TimeoutError:
            pass
    sock.close()


@test(ours="a")
def refused_while_in_use(a):
    left, right = connect(a, a)
    with fails_with(errno.EAGAIN):
        a.unload()
    ping_pong(left, right)


@test(ours="a", tags=["closes-listener"])
def refused_while_a_tcp_socket_has_a_message(a):
    """That socket does not hold the module, but the core gives it what comes to its address over RDMA."""
    a.run_afterwards("modprobe -r rds_tcp")
    a.run("modprobe rds_tcp")
    for ending in "read", "close":
        sink, source, queued = a.socket(transport=uapi.TRANSPORT_TCP), a.socket(), a.count("recv_queued")
        source.send(sink.name, b"unread")
        wait_for(lambda: a.count("recv_queued") > queued, "the message")
        source.close()
        with fails_with(errno.EAGAIN):
            a.unload()
        if ending == "read":
            sink.expect(b"unread")
        else:
            sink.close()
        a.unload()
        a.load()


def unload_during_a_slow_close(host):
    """One close_range() releases the RDS socket, lingers on the TCP one, and only then finishes freeing the MR."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as tcp:
        reader, _ = server.accept()
        with contextlib.suppress(BlockingIOError):
            while True:
                tcp.send(bytes(64 * KIB), socket.MSG_DONTWAIT)
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, int(PATIENCE)))
        os.dup2(tcp.fileno(), 900)
    owner, memory = host.socket(), host.buffer(uapi.PAGE)
    owner.get_mr(memory.address, memory.size)
    os.dup2(owner.sock.fileno(), 901)
    owner.close()
    with reader:
        port = f":{reader.getpeername()[1]:04X} "
        closing = Job(lambda: os.closerange(900, 902))
        wait_for(lambda: any(port in line and line.split()[3] == FIN_WAIT1
                             for line in system.read("/proc/net/tcp").splitlines()), "the TCP socket to linger")
        with fails_with(errno.EAGAIN):
            module.unload()
    closing.result()
    module.unload()


@test(ours="a")
def refused_while_a_closing_task_has_a_region(a):
    a.call(unload_during_a_slow_close)
    a.load()


def hold_files_over_unloading(host):
    """Returns the files that were held."""
    names = "sdp", "rds_rdma"
    patterns = [f"{directory}/*" for directory in (sdp.DEBUGFS, module.DEBUGFS, sdp.SYSCTLS, module.SYSCTLS)]
    patterns += [f"/sys/module/{name}/{part}" for name in names for part in ("version", "parameters/*")]
    held = {path: os.open(path, os.O_RDONLY if os.stat(path).st_mode & 0o400 else os.O_WRONLY)
            for pattern in patterns for path in glob.glob(pattern)}
    for name in names:
        module.unload(name)
    # The layer may refuse, since the files' operations are its own.
    with contextlib.suppress(BlockingIOError):
        module.unload("rdma_ulp")
    for descriptor in held.values():
        with fails_with(errno.EIO, errno.ENOENT, errno.ENODEV, errno.EBADF):
            os.read(descriptor, 100)
        with fails_with(errno.EIO, errno.ENOENT, errno.ENODEV, errno.EBADF):
            os.write(descriptor, b"all")
        os.close(descriptor)
    return list(held)


@test(ours="a", tags=["sample-rxe"])
def with_files_open(a):
    a.sdp_load()
    held = a.call(hold_files_over_unloading)
    check({f"{sdp.DEBUGFS}/sockets", f"{module.DEBUGFS}/reset"} < set(held), f"only {held} were open")


def unload_layer_under_its_files(host):
    module.unload()
    for name in "objects", "fault":
        with open(f"{module.LAYER_DEBUGFS}/{name}"), fails_with(errno.EAGAIN):
            module.unload("rdma_ulp")
    module.unload("rdma_ulp")


@test(ours="a", needs=["test build"])
def layer_stays_while_its_files_are_open(a):
    a.call(unload_layer_under_its_files)


@test(ours="a", needs=["two guests"], tags=["closes-listener"])
def while_the_peer_sends(a, b):
    sending = b.socket(send_buffer=256 * KIB).start(keep_writing, (a.address, 9))
    count = rounds(6 if b.ours else 2)
    for number in range(count):
        with during(f"round {number}"):
            received = a.count("ib_rx_cq_event")
            wait_for(lambda: a.count("ib_rx_cq_event") > received + 20, "the peer's traffic")
            a.unload()
            a.load()
    sending.stop()
    exchange(*connect(a, b))
    figures(unloads=count)


def close_reset_and_unload(host, socks):
    for sock in socks:
        sock.close()
    host.reset()
    host.unload()


@test(ours="ab", needs=["two guests"], tags=["closes-listener"])
def straight_after_a_drop(a, b):
    for number in range(rounds(4)):
        with during(f"round {number}"):
            traffic = Traffic(a, b)
            b.reset()
            traffic.advance()
            traffic.finish()
            a.call(close_reset_and_unload, [traffic.flows[0].source, traffic.flows[1].sink])
            a.load()


@test(ours="a", needs=["two guests"], tags=["closes-listener"])
def while_connecting(a, b):
    absent = a.absent_neighbour()
    for pause in 0, 0.005, 0.02:
        sock = a.socket()
        for address in b.address, absent, a.address:
            sock.send((address, 9), b"never read")
        time.sleep(pause)
        sock.close()
        a.unload()
        a.load()
    exchange(*connect(a, b))


@test(ours="ab", needs=["two guests"], tags=["closes-listener"])
def peer_counts_from_one_again(a, b):
    """b restarts, and its first messages are sent again after a drop: a must not take them for old ones."""
    left = a.socket()
    for number in range(rounds(4)):
        with during(f"round {number}"):
            right = b.socket()
            exchange(left, right, [100], 50)
            right.close()
            b.unload()
            b.load()
            right = b.socket()
            for message in range(8):
                right.send(left.name, b"%d" % message * 3000)
                b.reset()
            for message in range(8):
                left.expect(b"%d" % message * 3000)
            ping_pong(left, right)
            right.close()
    check(a.reconnects() > 0, "nothing was dropped")

# SPDX-License-Identifier: GPL-2.0
"""The generic netlink family rds_rdma, through rdsctl and through a bare socket."""
import errno
import json
import os
import select
import signal
import socket
import struct
import subprocess

from lib import system
from lib.checks import PATIENCE, check, check_equal, during, fails_with, wait_for
from lib.genetlink import (ACK, CONTROLLER, DUMP, FAMILY_ID, FAMILY_NAME, GET_FAMILY, NETLINK_GENERIC,
                           Netlink, attribute, attributes)
from lib.limits import USER
from lib.module import PARAMETERS, SYSCTLS
from lib.registry import test
from lib.remote import Remote
from lib.traffic import connect, ping_pong
from lib.uapi import KIB, PAGE

AS_USER = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
WITHOUT_DEBUGFS = ["unshare", "--mount", "sh", "-c", 'umount --lazy /sys/kernel/debug && exec "$@"', "sh"]
HISTORY_LEN = 16

SOL_NETLINK, ADD_MEMBERSHIP = 270, 1
GROUPS, GROUP_ID = 7, 2
GET_CONNECTION, GET_USAGE, RESET, EVENT = 1, 2, 3, 4
LOCAL, REMOTE, TOS = 1, 2, 3
CLONE_NEWNET = 0x40000000


def rdsctl(prefix, *words):
    return [*prefix, system.built_file("rdsctl"), *words]


def connection(host, remote, prefix=AS_USER):
    (found,) = (it for it in json.loads(host.run(rdsctl(prefix, "--json", "conns"))) if it["remote"] == remote)
    return found


class Client(Remote):
    """A bare socket. It finds the family in the first namespace, and may then move to a new one."""

    def __init__(self, _host, in_new_namespace=False):
        self.sock = Netlink(CONTROLLER)
        (reply,) = self.sock.ask(GET_FAMILY, attribute(FAMILY_NAME, b"rds_rdma\0"))
        (self.sock.family_id,) = struct.unpack("H", reply[FAMILY_ID])
        (self.group,) = struct.unpack("I", attributes(attributes(reply[GROUPS])[1])[GROUP_ID])
        if in_new_namespace:
            with open("/proc/thread-self/ns/net") as first:
                check_equal(system.libc.unshare(CLONE_NEWNET), 0, "unshare")
                self.sock = Netlink(self.sock.family_id)
                check_equal(system.libc.setns(first.fileno(), CLONE_NEWNET), 0, "setns")
            self.sock.bind((0, 0))

    def send(self, *args, **options):
        self.sock.request(*args, **options)

    def ask(self, *args, **options):
        return self.sock.ask(*args, **options)

    def join(self):
        self.sock.setsockopt(SOL_NETLINK, ADD_MEMBERSHIP, self.group)

    def has_heard(self):
        return bool(select.select([self.sock], [], [], 0)[0])

    def close(self):
        self.sock.close()


class Events(Remote):
    """`rdsctl events`, run by an ordinary user."""

    def __init__(self, _host, *options):
        self.process = subprocess.Popen(rdsctl(AS_USER, "events", *options), stdout=subprocess.PIPE,
                                        stderr=subprocess.STDOUT, bufsize=0)
        wait_for(self.has_joined, "rdsctl to join the group")

    def has_joined(self):
        """The table shows the first 32 groups. The controller's is among them, and is joined last."""
        rows = (line.split() for line in system.read("/proc/net/netlink").splitlines()[1:])
        return any(row[1:3] == [str(NETLINK_GENERIC), str(self.process.pid)] and int(row[3], 16) & 1 << CONTROLLER - 1
                   for row in rows)

    def line(self):
        check(select.select([self.process.stdout], [], [], PATIENCE)[0], "rdsctl events printed nothing")
        return self.process.stdout.readline().decode()

    def until(self, **wanted):
        """Returns the events up to the first that has these values."""
        seen = [json.loads(self.line())]
        while not wanted.items() <= seen[-1].items():
            seen.append(json.loads(self.line()))
        return seen

    def signal(self, number):
        self.process.send_signal(number)

    def end(self):
        output, _ = self.process.communicate(timeout=PATIENCE)
        return self.process.returncode, output.decode()


@test(ours="ab")
def user_reads_without_debugfs(a, b):
    source, sink = connect(a, b)
    before, far_before = connection(a, b.address), connection(b, a.address)
    sizes = 0, 100, 5000, 70000
    for size in sizes:
        source.send(sink.name, bytes(size))
        sink.expect(bytes(size))
    wait_for(lambda: a.unacknowledged() == 0, "the acks")
    found, far = connection(a, b.address, WITHOUT_DEBUGFS + AS_USER), connection(b, a.address)
    for key, amount in ("messages", len(sizes)), ("bytes", sum(sizes)):
        check_equal(found["sent"][key] - before["sent"][key], amount, f"{key} sent")
        check_equal(far["received"][key] - far_before["received"][key], amount, f"{key} received")
    check_equal(found["received"], before["received"], "what the sender has received")
    check_equal([found[key] for key in ("state", "device", "queued", "unacked", "waiting")],
                ["up", a.device, 0, 0, False], "the connection")
    check(found["state_age_ms"] > before["state_age_ms"], "its age stands still")

    line = a.debugfs_connection(b.address)
    check_equal(set(found["details"]), set(line), "the keys of the details")
    for key in "local", "tos", "state", "device", "qp", "version", "features", "fragment", "drops", "last_drop":
        check_equal(found["details"][key], line[key], key)
    check_equal((found["qp"]["number"], found["send_ring"]["size"]),
                (int(line["qp"]), int(line["send_ring"].split("/")[1])), "the numbers")


@test(ours="a", needs=["rxe"])
def waiting_messages_and_a_long_dump(a):
    sock, nowhere = a.socket(), a.absent_neighbour()
    for more, queued in (3, 3), (297, 300):
        for _ in range(more):
            sock.send((nowhere, 9), b"x")
        found = connection(a, nowhere)
        check_equal((found["queued"], found["waiting"], found["qp"]), (queued, True, None), "waiting")
    sock.cancel((nowhere, 9))
    found = connection(a, nowhere)
    check_equal((found["queued"], found["waiting"]), (0, False), "after cancelling")

    others = [f"{nowhere.rsplit('.', 1)[0]}.{number}" for number in range(100, 140)]
    for address in others:
        sock.send((address, 9), b"x")
    wait_for(lambda: len(a.debugfs_connections()) > len(others), "the connections")
    listed = [socket.inet_ntoa(it[REMOTE]) for it in a.call(Client).ask(GET_CONNECTION, flags=DUMP)]
    check_equal(listed, [nowhere, *others], "a dump of several datagrams")


@test(ours="ab", needs=["regions"])
def usage_of_limits(a, b):
    name, device, used, limit = 34, 8, 35, 36
    client = a.call(Client)

    def usage(of, on=""):
        (found,) = (it for it in client.ask(GET_USAGE, flags=DUMP)
                    if (it[name], it.get(device, b"\0")) == (f"{of}\0".encode(), f"{on}\0".encode()))
        return struct.unpack("QQ", found[used] + found[limit])
    a.change(f"{SYSCTLS}/max_recv_allocation", 50000)
    check_equal(usage("recv_memory"), (0, 50000 * 4 * KIB), "receive memory at first")
    sock, _ = connect(a, b)
    check(usage("recv_memory")[0] > 0, "a connection holds no receive memory")
    buffer = a.buffer(16 * PAGE)
    for size in 100, 100, 16 * PAGE:
        sock.get_mr(buffer.address, size)
    for pool, held in ("mr_8k_pool", 2), ("mr_1m_pool", 1):
        count, most = usage(pool, a.device)
        check_equal(count, held, pool)
        check(count < most <= int(a.read(f"{PARAMETERS}/rds_ib_{pool}_size")), f"{pool} has a limit of {most}")
    check_equal(usage("connect_slots"), (0, 4), "connect slots")
    a.change(f"{PARAMETERS}/max_peer_connections", 77)
    check_equal(usage("max_peer_connections")[1], 77, "the limit on peers")


@test(ours="ab")
def reset_needs_net_admin(a, b):
    ends = connect(a, b)
    prefixes = [AS_USER, ["setpriv", "--bounding-set=-net_admin"]]
    if os.path.exists("/proc/self/ns/user"):
        prefixes.append(["unshare", "--map-root-user"])
    for prefix in prefixes:
        status, output = a.attempt(rdsctl(prefix, "reset", "--all"))
        check(status == 1 and "CAP_NET_ADMIN" in output, f"{prefix}: status {status}: {output}")
    check_equal(a.drops(b.address), 0, "drops")
    capable = [*WITHOUT_DEBUGFS, *AS_USER, "--inh-caps=+net_admin", "--ambient-caps=+net_admin"]
    a.run(rdsctl(capable, "reset", a.address, b.address))
    ping_pong(*ends)
    check_equal(connection(a, b.address)["drops_by_reason"].get("reset"), 1, "resets")


@test(ours="ab")
def another_namespace_sees_nothing(a, b):
    ends = connect(a, b)
    inside, outside = a.call(Client), a.call(Client, in_new_namespace=True)
    for command, flags in (GET_CONNECTION, DUMP), (GET_USAGE, DUMP), (RESET, ACK):
        with fails_with(errno.ENOENT):
            outside.ask(command, flags=flags)
    status, output = a.attempt(rdsctl(["unshare", "--net"], "conns", "--history"))
    check(status == 1 and "initial network namespace" in output, f"status {status}: {output}")
    inside.join()
    outside.join()
    a.reset()
    ping_pong(*ends)
    wait_for(inside.has_heard, "an event")
    check(not outside.has_heard(), "an event has reached another namespace")


@test(ours="ab")
def bad_requests(a, b):
    ends = connect(a, b)
    client = a.call(Client)
    ours, theirs = socket.inet_aton(a.address), socket.inet_aton(b.address)
    cases = {
        "no such command": (errno.EOPNOTSUPP, 99, b"", ACK),
        "an event": (errno.EOPNOTSUPP, EVENT, b"", ACK),
        "no dump": (errno.EOPNOTSUPP, GET_CONNECTION, b"", ACK),
        "a dump of a reset": (errno.EOPNOTSUPP, RESET, b"", DUMP),
        "a short address": (errno.EINVAL, RESET, attribute(LOCAL, ours[:3]), ACK),
        "an empty address": (errno.EINVAL, RESET, attribute(REMOTE, b""), ACK),
        "a long address": (errno.EINVAL, RESET, attribute(REMOTE, bytes(2000)), ACK),
        "a long tos": (errno.EINVAL, RESET, attribute(TOS, bytes(4)), ACK),
        "an unknown attribute": (errno.EINVAL, RESET, attribute(99, ours), ACK),
        "an attribute past the end": (errno.EINVAL, RESET, struct.pack("HH", 200, LOCAL) + ours, ACK),
        "another lane": (errno.ENOENT, RESET, attribute(REMOTE, theirs) + attribute(TOS, b"\x09"), ACK),
        "other ends": (errno.ENOENT, RESET, attribute(LOCAL, ours) + attribute(REMOTE, ours), ACK),
    }
    for name, (number, *request) in cases.items():
        with during(name), fails_with(number):
            client.ask(*request)
    ping_pong(*ends)
    check_equal(a.drops(b.address), 0, "drops")


@test(ours="ab", needs=["two guests"])
def drop_outlasts_failed_attempts(a, b):
    source, sink = connect(a, b)
    events = a.call(Events, "--json")
    sink.close()
    b.unload()
    (drop,) = events.until(event="dropped")
    source.send((b.address, 4000), b"waits")
    attempts = events.until(event="attempt_failed", count=8)
    repeats = [new["count"] for old, new in zip(attempts, attempts[1:]) if old["reason"] == new["reason"]]
    check(set(repeats) <= {2, 4, 8}, f"repeats were reported: {attempts}")

    found = connection(a, b.address)
    check_equal(found["drops_by_reason"], {drop["reason"]: 1}, "drops")
    check_equal(found["last_drop"]["reason"], drop["reason"], "the last drop")
    check(found["failed_attempts"] >= 8 and found["waiting"], f"{found}")
    check_equal(found["last_failed_attempt"]["reason"], "rejected", "the last attempt")
    check(found["state_age_ms"] > found["last_failed_attempt"]["age_ms"], f"an attempt has restarted its age: {found}")
    check_equal([it["event"] for it in found["history"]][-3:], ["up", "dropped", "attempt_failed"], "the history")
    check(found["history"][-1]["count"] >= 8, f"the history: {found['history']}")
    b.load()
    check_equal(events.until(event="up")[-1]["device"], a.device, "the device")
    check_equal(connection(a, b.address)["last_drop"]["reason"], drop["reason"], "the last drop afterwards")


@test(ours="ab", tags=["sample-rxe"])
def events_history_and_overrun(a, b):
    ends = connect(a, b)
    key = {"local": a.address, "remote": b.address, "tos": 0}
    events = a.call(Events, "--json")
    default = a.read("/proc/sys/net/core/rmem_default")
    a.change("/proc/sys/net/core/rmem_default", 4 * KIB)
    stopped = a.call(Events, "--json")
    a.write("/proc/sys/net/core/rmem_default", default)
    stopped.signal(signal.SIGSTOP)
    count = HISTORY_LEN // 2 + 1
    for _ in range(count):
        a.reset(f"{a.address} {b.address} 0")
        ping_pong(*ends)
        events.until(event="dropped", reason="reset", **key)
        events.until(event="up", device=a.device, **key)
    stopped.signal(signal.SIGCONT)
    stopped.until(event="overrun")

    found = connection(a, b.address)
    ages = [it["age_ms"] for it in found["history"]]
    check_equal(found["drops_by_reason"]["reset"], count, "resets")
    check_equal((len(ages), found["history"][-1]["event"]), (HISTORY_LEN, "up"), "the history")
    check_equal(ages, sorted(ages, reverse=True), "the order of the history")
    a.reset(f"{a.address} {b.address} 0")
    stopped.until(event="dropped", **key)


@test(ours="a", tags=["sample-rxe"])
def unloading_with_a_listener(a):
    ends = connect(a, a)
    wait_for(lambda: all(line["state"] == "up" for line in a.debugfs_connections()), "both halves")
    once, events = a.call(Events, "--count", "1"), a.call(Events)
    a.reset()
    ping_pong(*ends)
    status, output = once.end()
    check(status == 0 and output.endswith(f"Z {a.address} to {a.address} tos 0 dropped: reset\n"), output)
    for end in ends:
        end.close()
    a.unload()
    status, output = events.end()
    check(status == 1 and output.endswith("rds_rdma has been unloaded\n"), f"status {status}: {output}")

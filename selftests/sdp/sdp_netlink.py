# SPDX-License-Identifier: GPL-2.0
"""The generic netlink family sdp: what each user may see and do, through rdsctl and through a bare socket."""
import errno
import json
import os
import re
import struct
import sys

from lib import module, moving, sdp, system
from lib.checks import PATIENCE, check, check_equal, during, fails_with, wait_for
from lib.container import two_containers
from lib.genetlink import ACK, DUMP, Netlink, attribute, attributes, family_id
from lib.host import Host
from lib.limits import OTHER_USER, ROOT, USER, acting_as, socket_of
from lib.programs import NOBODY
from lib.registry import test
from lib.stream import Stream
from lib.stream_traffic import await_no_connections, connect, join, line_of, listen, ping_pong
from lib.uapi import KIB

GET_LISTENER, GET_CONNECTION, GET_TCP, GET_COUNTER, GET_USAGE, RESET = range(1, 7)
ID, ALL, LOCAL, PORT, INODE, NAME, VALUE, LIMIT = 1, 2, 3, 6, 10, 32, 33, 34
WITHOUT_DEBUGFS = "unshare", "--mount", "sh", "-c", 'umount --lazy /sys/kernel/debug && exec "$@"', "sh"
OVERFLOW_UID = 65534
# What goes on changing on a connection that its programs have left alone.
RESTLESS = {"credits", "posted", "memory"}


def rdsctl(prefix, *words):
    return [*prefix, system.built_file("rdsctl"), *words]


def conns(*prefix):
    """SDP's entries, by transport and inode."""
    listed = json.loads(system.run(rdsctl(prefix, "--json", "conns")))
    return {(it["transport"], it["inode"]): it for it in listed if it["transport"].startswith("sdp")}


def inode(sock):
    return os.fstat(sock.fileno()).st_ino


def number(value):
    return int.from_bytes(value, sys.byteorder)


def client():
    return Netlink(family_id("sdp"))


def dump(command):
    with client() as sock:
        return sock.ask(command, flags=DUMP)


def steady(line):
    return {key: value for key, value in line.items() if key not in RESTLESS}


def read_as_a_user(a: Host) -> None:
    listener = socket_of(OTHER_USER, True, a.address6).listen_on(a.address6, 0, 7)
    near = socket_of(OTHER_USER, True, a.address6).connect_to(listener.getsockname())
    far = listener.accept_one()
    near.write_all(300)
    wait_for(lambda: far.unread() == 300 and near.unsent() == 0, "the bytes")
    victim, _peer = connect(a, a)
    a.sdp_reset(line_of(a, victim)["id"])
    a.sdp_tune(return_timeout_ms=1000 * PATIENCE)
    moved, _other = moving.moved_pair(a, a)

    seen = conns(*WITHOUT_DEBUGFS, *NOBODY)
    for sock, uid in (listener, OTHER_USER), (near, OTHER_USER), (far, ROOT):
        check_equal([seen["sdp", inode(sock)][key] for key in ("uid", "processes")], [uid, []], "another's socket")
    check_equal([seen["sdp", inode(listener)][key] for key in ("backlog", "backlog_limit")], [0, 7], "the backlog")
    check_equal([seen["sdp", inode(far)][key] for key in ("recv_queue", "received", "device", "last_drop")],
                [300, 300, a.device, None], "the reader")
    check(not any("qp" in it or "qp" in it["details"] for it in seen.values()), f"a user is told of a QP: {seen}")
    check_equal(seen["sdp-ulp", inode(moved)]["id"], seen["sdp", inode(moved)]["id"], "the id of a moved connection")
    counters = json.loads(system.run(rdsctl((*WITHOUT_DEBUGFS, *NOBODY), "--json", "stats", "sdp_")))
    check_equal(set(counters), {f"sdp_{name}" for name in sdp.counters()}, "the counters")
    check_equal((counters["sdp_drop_reset"], counters["sdp_moves"]), (1, 2), "resets and moves")

    seen = conns()
    for transport, sock in ("sdp", listener), ("sdp", near), ("sdp", far), ("sdp-ulp", moved):
        found = seen[transport, inode(sock)]
        details = found["details"]
        (line,) = (it for it in sdp.sockets("sockets" if transport == "sdp" else "tcp")
                   if (it["local"], it["remote"]) == (details["local"], details["remote"]))
        check_equal((set(details), steady(details)), (set(line), steady(line)), "the details")
        check_equal([it["pid"] for it in found["processes"]], [os.getpid()], "the processes")


@test(needs=["sdp"])
def user_reads_without_debugfs(a: Host) -> None:
    a.call(read_as_a_user)


def show_owners(a: Host) -> None:
    listener = socket_of(OTHER_USER, True).listen_on(a.address)
    near = a.stream().connect_to(listener.getsockname())
    listener.await_event("IN")
    system.write("/proc/self/comm", "a\x1b[2Jb")
    table = system.run(rdsctl((), "conns"))
    process = re.escape(rf"{os.getpid()}/a\u{{1b}}[2Jb\n")
    check(re.search(rf":{listener.port()} .* listen .* {OTHER_USER} +{process}$", table, re.MULTILINE), table)
    check(re.search(rf":{listener.port()} +\S+:{near.port()} .* - +-$", table, re.MULTILINE), f"unaccepted: {table}")


@test(needs=["sdp"])
def owners(a: Host) -> None:
    a.call(show_owners)


def reset_as_each(a: Host) -> None:
    ends = connect(a, a)
    for prefix in NOBODY, ("setpriv", "--bounding-set=-net_admin"):
        status, output = system.attempt(rdsctl(prefix, "reset", "--sdp", "all"))
        check(status == 1 and "CAP_NET_ADMIN" in output, f"{prefix}: status {status}: {output}")
    with during("a socket that a user has opened, and root writes to"):
        with acting_as(USER):
            sock = client()
        with sock, fails_with(errno.EPERM):
            sock.ask(RESET, attribute(ALL))
    ping_pong(*ends)
    capable = *WITHOUT_DEBUGFS, *NOBODY, "--inh-caps=+net_admin", "--ambient-caps=+net_admin"
    system.run(rdsctl(capable, "reset", "--sdp", line_of(a, ends[0])["id"]))
    ends[0].await_event("ERR")
    check_equal(ends[0].error(), "ECONNABORTED", "the error after a reset")


@test(needs=["sdp"])
def reset_needs_net_admin(a: Host) -> None:
    a.call(reset_as_each)


def act_in_user_namespaces(a: Host) -> None:
    others, ends = socket_of(OTHER_USER, True).listen_on(a.address), connect(a, a)
    seen = conns("unshare", "--map-user=5")
    check_equal([seen["sdp", inode(sock)]["uid"] for sock in (ends[0], others)], [5, OVERFLOW_UID],
                "the users, in a user namespace that has only root")
    status, output = system.attempt(rdsctl(["unshare", "--map-root-user"], "reset", "--sdp", "all"))
    check(status == 1 and "CAP_NET_ADMIN" in output, f"resetting the host's: status {status}: {output}")
    in_container = "unshare", "--map-root-user", "--net"
    system.run(rdsctl(in_container, "reset", "--sdp", "all"))
    status, output = system.attempt(rdsctl(in_container, "stats", "sdp_"))
    check(status == 1 and "first network namespace" in output, f"the counters: status {status}: {output}")
    ping_pong(*ends)


@test(needs=["sdp", "stock kernel"])
def user_namespaces(a: Host) -> None:
    """The debug kernel has none."""
    a.call(act_in_user_namespaces)


def inodes():
    return sorted(number(it[INODE]) for command in (GET_LISTENER, GET_CONNECTION, GET_TCP) for it in dump(command))


def look_from_namespaces(a: Host) -> None:
    left, right = two_containers(a)
    outer = [listen(a), *connect(a, a), *moving.join(a, moving.listen(a))]
    listener, tcp_listener = listen(right), moving.listen(right)
    near, far = join(left, listener)
    tcp_near, tcp_far = moving.join(left, tcp_listener)
    for found, own in ((inodes(), outer), (left.inside(inodes), [near, tcp_near]),
                       (right.inside(inodes), [listener, far, tcp_far])):
        check_equal(found, sorted(map(inode, own)), "a namespace's sockets")
    with left.inside(client) as sock, fails_with(errno.ENOENT):
        sock.ask(RESET, attribute(ID, struct.pack("Q", int(line_of(a, outer[1])["id"]))))

    for command in GET_COUNTER, GET_USAGE:
        check(left.inside(dump, command), "the host's root is told nothing in a container")
        with left.entered(), acting_as(USER), fails_with(errno.EPERM):
            dump(command)


@test(needs=["sdp", "rxe"])
def namespaces(a: Host) -> None:
    a.call(look_from_namespaces)


def dump_many(a: Host) -> None:
    first, tcp_listener = listen(a), moving.listen(a)
    sharing = Stream().listen_on("127.0.0.1", first.port())
    # With one longer message before the rest, the first datagram ends inside a message and not between two.
    longer = Stream(ipv6=True).listen_on(a.address6, 7000)
    kinds = {GET_LISTENER: [first, sharing, longer, *(listen(a) for _ in range(60))],
             GET_CONNECTION: [end for _ in range(10) for end in join(a, first)],
             GET_TCP: [end for _ in range(20) for end in moving.join(a, tcp_listener)]}
    for command, socks in kinds.items():
        with during(f"command {command}"), client() as sock:
            found = sock.ask(command, flags=DUMP)
            check(sock.datagrams > 1, "it has fitted in one datagram")
            check_equal(sorted((number(it[INODE]), number(attributes(it[LOCAL])[PORT])) for it in found),
                        sorted((inode(it), it.port()) for it in socks), "the sockets")

    with during("connections that go under an open dump"), client() as sock:
        sock.request(GET_CONNECTION, flags=DUMP)
        for end in kinds[GET_CONNECTION]:
            end.close()
        await_no_connections(a)
        check(0 < len(sock.replies()) < len(kinds[GET_CONNECTION]), "the dump was not open")


@test(needs=["sdp"])
def long_dumps(a: Host) -> None:
    a.call(dump_many)


def usage():
    with acting_as(USER):
        return {it[NAME].decode().rstrip("\0"): (number(it[VALUE]), number(it[LIMIT])) for it in dump(GET_USAGE)}


def change_limits(a: Host) -> None:
    memory = 64 << 20
    a.sdp_tune(max_connections=2, max_memory=memory)
    check_equal(usage(), {"connections": (0, 2), "send_memory": (0, memory), "recv_memory": (0, memory)}, "at first")
    listener = listen(a)
    first = join(a, listener)
    check_equal(usage()["connections"], (2, 2), "at the limit")
    with fails_with(errno.ENOBUFS):
        join(a, listener)
    a.sdp_tune(max_connections=4)
    second = join(a, listener)
    a.sdp_tune(max_connections=1)
    check_equal(usage()["connections"], (4, 1), "above a lowered limit")
    ping_pong(*first)
    second[0].write_all(300 * KIB)
    wait_for(lambda: second[1].unread() == 300 * KIB, "the bytes")
    check(usage()["recv_memory"][0] >= 300 * KIB, f"unread bytes are not counted: {usage()}")
    for end in *first, *second:
        end.close()
    wait_for(lambda: not any(used for used, _ in usage().values()), "all to be given back")


@test(needs=["sdp"])
def usage_of_limits(a: Host) -> None:
    a.call(change_limits)


def send_bad_requests(a: Host) -> None:
    ends = connect(a, a)
    own = struct.pack("Q", int(line_of(a, ends[0])["id"]))
    cases = {
        "no such command": (errno.EOPNOTSUPP, 99, b"", ACK),
        "no dump": (errno.EOPNOTSUPP, GET_CONNECTION, b"", ACK),
        "a dump of a reset": (errno.EOPNOTSUPP, RESET, attribute(ALL), DUMP),
        "a dump with an attribute": (errno.EINVAL, GET_CONNECTION, attribute(ID, own), DUMP),
        "no choice": (errno.EINVAL, RESET, b"", ACK),
        "two choices": (errno.EINVAL, RESET, attribute(ID, own) + attribute(ALL), ACK),
        "a short id": (errno.EINVAL, RESET, attribute(ID, own[:4]), ACK),
        "a flag with a value": (errno.ERANGE, RESET, attribute(ALL, own), ACK),
        "an unknown attribute": (errno.EINVAL, RESET, attribute(ALL) + attribute(99), ACK),
        "an attribute past the end": (errno.EINVAL, RESET, struct.pack("HH", 200, ID) + own, ACK),
        "no such id": (errno.ENOENT, RESET, attribute(ID, b"\xff" * 8), ACK),
    }
    with client() as sock:
        for name, (error, *request) in cases.items():
            with during(name), fails_with(error):
                sock.ask(*request)
    ping_pong(*ends)


@test(needs=["sdp"], tags=["sample-rxe"])
def bad_requests(a: Host) -> None:
    a.call(send_bad_requests)


def unload_under_dumps(a: Host) -> None:
    with client() as finished, client() as abandoned, client() as late:
        for sock in finished, abandoned:
            sock.request(GET_COUNTER, flags=DUMP)
        check_equal(sdp.holders(), 2, "the holders of the module")
        with fails_with(errno.EAGAIN):
            module.unload("sdp")
        check_equal([it[NAME].decode().rstrip("\0") for it in finished.replies()], list(sdp.counters()), "the names")
        abandoned.close()
        module.unload("sdp")
        with fails_with(errno.ENOENT):
            late.ask(GET_COUNTER, flags=DUMP)
    a.sdp_load()
    ends = connect(a, a)
    check_equal(len(dump(GET_CONNECTION)), len(ends), "the connections after loading again")


@test(needs=["sdp"], tags=["sample-rxe"])
def open_dump_holds_the_module(a: Host) -> None:
    a.call(unload_under_dumps)

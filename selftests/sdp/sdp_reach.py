# SPDX-License-Identifier: GPL-2.0
"""sdp-run reaches a program however it makes its calls, and however it is linked and started."""
import shlex
import socket
import sys

from lib import system
from lib.checks import check, check_equal, during, wait_for
from lib.host import Host
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.moving import move_at_once
from lib.programs import MAY_MOVE, NOBODY, Program, check_outcome, echo_client, echo_server, scratch, serving
from lib.registry import test

# The lab's other kernels have neither seccomp nor io_uring.
NEEDS = ["lab", "sdp", "stock kernel"]
PORT = 4200
BUILDS = [KsftNamedVariant("dynamic", ""), KsftNamedVariant("static", "_static")]
ALLOWING, FORBIDDING = ["--sdp", f":{PORT}"], ["--tcp", f":{PORT}"]
PTRACE_SCOPE = "/proc/sys/kernel/yama/ptrace_scope"


def line(command: list[object]) -> str:
    return shlex.join(map(str, command))


@test(needs=NEEDS)
@ksft_variants(BUILDS)
def ways_of_calling(a: Host, b: Host, build: str) -> None:
    move_at_once(a, b)
    for way in "libc", "raw", "uring":
        with during(way), serving(b, PORT, echo_server(b, PORT, way, build), []):
            check_outcome(a, "rdma", echo_client(a, b, PORT, way, build), [])


@test(needs=NEEDS)
@ksft_variants(BUILDS)
def rules_hold(a: Host, b: Host, build: str) -> None:
    def client(way: str) -> list[object]:
        return echo_client(a, b, PORT, way, build)

    move_at_once(a, b)
    with serving(b, PORT, echo_server(b, PORT, "libc", build), ALLOWING) as server:
        for way in "libc", "sendto", "sendmsg", "sendmmsg":
            check_equal(check_outcome(a, "rdma", client(way), ALLOWING).verdicts("connect"), [MAY_MOVE], "the log")
        for way in "libc", "sendmsg", "raw", "uring":
            check_outcome(a, "plain", client(way), FORBIDDING)
        # Its first connect was allowed, so the socket has the ULP.
        check_outcome(a, "rule", client("retry"), FORBIDDING)
    check_equal(server.verdicts("listen"), [MAY_MOVE], "the server's log")


def hand_listener(b: Host, way: str, build: str, options: list[object]) -> Program:
    """Starts a server with a listener that was made outside sdp-run."""
    command = echo_server(b, PORT, way, build)
    with socket.create_server((b.address, PORT)) as listener:
        if way == "inherited":
            return Program(b, command, options, stdin=listener)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(ours, [b"."], [listener.fileno()])
            return Program(b, command, options, stdin=theirs)


def accepts(b: Host, pid: int) -> bool:
    return "accept" in system.read(f"/proc/{pid}/stack")


@test(needs=NEEDS)
@ksft_variants(BUILDS)
def listeners_from_outside(a: Host, b: Host, build: str) -> None:
    move_at_once(a, b)
    # With this other server, b answers offers in any case.
    with serving(b, PORT + 1, echo_server(b, PORT + 1), []):
        for way in "inherited", "passed":
            for options, expected in ([], "rdma"), (ALLOWING, "rdma"), (FORBIDDING, "refused"):
                with during(f"{way}, {options}"):
                    server = b.call(hand_listener, way, build, options)
                    wait_for(lambda: b.call(accepts, server.pid()), "the server")
                    check_outcome(a, expected, echo_client(a, b, PORT), [])
                    server.stop()


@test(needs=NEEDS)
def children(a: Host, b: Host) -> None:
    move_at_once(a, b)
    go, static = (echo_client(a, b, PORT, "bare", build) for build in ("_go", "_static"))
    script = f"{a.call(scratch)}/script"
    a.write(script, f"#!/bin/busybox sh\n{line(static)}")
    a.run(f"chmod +x {script}")
    spawn = "import os, sys; os.waitpid(os.posix_spawnp(os.path.basename(sys.argv[1]), sys.argv[1:], os.environ), 0)"
    with serving(b, PORT, ["env", *echo_server(b, PORT, "bare", "_go")], []):
        for command in go, ["sh", "-c", f"{line(go)}; true"], [sys.executable, "-S", "-c", spawn, *static], [script]:
            check_equal(check_outcome(a, "rdma", command, []).verdicts("connect"), [MAY_MOVE], "the log")
        check_outcome(a, "plain", echo_client(a, b, PORT, "bare"), [])
        check_outcome(a, "plain", ["env", "-u", "LD_PRELOAD", *static], [])
    check_equal(a.run("sdp-run busybox sh -c env").count("GODEBUG=multipathtcp=0\n"), 1, "what keeps Go off MPTCP")


@test(needs=NEEDS)
def nested(a: Host, b: Host) -> None:
    move_at_once(a, b)
    with serving(b, PORT, echo_server(b, PORT), []):
        for build in "", "_static":
            for outer, inner, expected in ([], FORBIDDING, "plain"), (FORBIDDING, [], "rdma"):
                command = line(["sdp-run", *inner, *echo_client(a, b, PORT, "libc", build)])
                client = check_outcome(a, expected, ["busybox", "sh", "-c", f"{command}; true"], outer)
                check_equal(client.output(), expected, "all that was said")


@test(needs=NEEDS)
def without_privilege(a: Host, b: Host) -> None:
    def client(way: str) -> list[object]:
        return echo_client(a, b, PORT, way, "_static")

    def new_privileges(*command: object) -> bool:
        return "NoNewPrivs:\t0" in a.call(Program, [*command, "/proc/self/status"], [], NOBODY).finish()

    move_at_once(a, b)
    for host in a, b:
        host.change(PTRACE_SCOPE, 1)
    with serving(b, PORT, echo_server(b, PORT, "libc", "_static"), ALLOWING, NOBODY):
        check_outcome(a, "rdma", client("libc"), ALLOWING, NOBODY)
        # Yama hides a child from the supervisor, which can then act only where there is no rule.
        check_outcome(a, "rdma", client("forked"), [], NOBODY)
        hidden = check_outcome(a, "plain", client("forked"), ALLOWING, NOBODY)
        check("may not trace" in hidden.log()[0], f"the log: {hidden.log()}")
    check(new_privileges("cat") and not new_privileges("busybox", "cat"), "only a static program loses them")

    copy = f"{a.call(scratch)}/busybox"
    a.run(f"install -m 2755 /bin/busybox {copy}")
    check(new_privileges(copy, "cat"), "a set-group-ID program has lost its privileges")


def daemons(host: Host, name: str) -> list[str]:
    return host.attempt(f"pgrep --runstates D,R,S --exact sdp-{name}")[1].split()


def await_no_daemon(host: Host) -> None:
    wait_for(lambda: not daemons(host, "keeper") + daemons(host, "supervisor"), "the supervisor to end")


@test(needs=NEEDS)
def supervisor_is_unseen(a: Host, b: Host) -> None:
    # Its parent, group and session; its descriptors, children and signals; and last its pid.
    report = ("read -r children </proc/$$/task/$$/children; echo children: $children; cut -d' ' -f4-6 /proc/$$/stat; "
              "ls /proc/$$/fd; grep -E '^Sig(Blk|Ign)' /proc/self/status; echo $$; exit 7")
    wrapper = "env", "--ignore-signal=PIPE", "--block-signal=USR1"
    outputs = []
    for options in None, []:
        program = a.call(Program, ["env", "busybox", "sh", "-c", report], options, wrapper)
        outputs.append(program.finish(7).removesuffix(str(program.pid())))
    check_equal(outputs[1], outputs[0], "what a static program sees of itself")

    move_at_once(a, b)
    # This returns only when no process holds its output's pipe, and it leaves a daemon.
    daemon = line(echo_server(b, PORT, "libc", "_static"))
    pid = int(b.run(["sdp-run", "busybox", "sh", "-c", f"{daemon} >/dev/null 2>&1 & echo $!"]))
    wait_for(lambda: b.call(accepts, pid), "the daemon")
    check_outcome(a, "rdma", echo_client(a, b, PORT), [])
    check(daemons(b, "supervisor"), "the supervisor has not outlived sdp-run")
    b.run(f"kill {pid}")
    await_no_daemon(b)


@test(needs=NEEDS)
def supervisor_is_killed(a: Host, b: Host) -> None:
    def kill(signal: str, name: str) -> None:
        (pid,) = wait_for(lambda: daemons(b, name), f"a {name}")
        b.run(f"kill -{signal} {pid}")

    move_at_once(a, b)
    await_no_daemon(b)
    with serving(b, PORT, echo_server(b, PORT, "libc", "_static"), []):
        for signals in [("KILL", "supervisor")], [("TERM", "supervisor"), ("KILL", "keeper")]:
            for signal in signals:
                kill(*signal)
            # The second needs an accept that began after the kill.
            for _ in range(2):
                check_outcome(a, "rdma", echo_client(a, b, PORT), [])
    await_no_daemon(b)


@test(needs=NEEDS)
def seccomp_is_forbidden(a: Host, b: Host) -> None:
    move_at_once(a, b)
    confined = system.built_file("tcp_echo"), "confined", *NOBODY
    static = line(echo_client(a, b, PORT, "libc", "_static"))
    with serving(b, PORT, echo_server(b, PORT), []):
        command = ["busybox", "sh", "-c", f"grep NoNewPrivs /proc/self/status; /bin/sh -c '{static}'"]
        output = check_outcome(a, "plain", command, [], confined).output()
        check(output.count("stays on TCP: no seccomp listener") == 1 and "NoNewPrivs:\t0" in output, output)
        check_outcome(a, "rdma", echo_client(a, b, PORT), [], confined)

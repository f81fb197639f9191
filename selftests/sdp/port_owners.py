# SPDX-License-Identifier: GPL-2.0
"""A port has one owner, whether it is bound on TCP or on SDP."""
import errno
import itertools
import socket

from lib import sdp
from lib.checks import check, check_equal, during, fails_with
from lib.host import Host
from lib.limits import OTHER_USER, ROOT, USER, acting_as, socket_of
from lib.registry import test
from lib.stream import Stream
from lib.stream_traffic import listen, ping_pong

# Below the ephemeral ports, which other connections may have.
PORT = 20100
IPV4 = "/proc/sys/net/ipv4"


def failing_call(sock: Stream, address: str, listens: bool = True) -> str | None:
    """Which of bind and listen finds the port in use."""
    call = "bind"
    try:
        sock.bind((address, PORT))
        call = "listen"
        if listens:
            sock.listen()
    except OSError as error:
        check_equal(error.errno, errno.EADDRINUSE, f"the error of {call}")
        return call
    return None


def use_sdp(host: Host) -> None:
    with listen(host) as listener:
        ping_pong(Stream().connect_to(listener.getsockname()), listener.accept_one())


def compare_rivals(host: Host) -> None:
    places = [("0.0.0.0", {}), (host.address, {}), ("127.0.0.1", {}), ("::", {"IPV6_V6ONLY": 0}),
              ("::", {"IPV6_V6ONLY": 1}), (host.address6, {}), (f"::ffff:{host.address}", {"IPV6_V6ONLY": 0})]

    def outcomes(holds_sdp: bool, rival_sdp: bool, address: str, options: dict[str, int], listens: bool) -> list:
        found = []
        with socket_of(USER, holds_sdp, address, **options) as holder:
            check_equal(failing_call(holder, address, listens), None, "the holder's failure")
            for (second, wanted), reuse in itertools.product(places, (0, 1)):
                with socket_of(OTHER_USER, rival_sdp, second, SO_REUSEADDR=reuse, **wanted) as rival:
                    found.append(failing_call(rival, second))
        return found

    for (address, options), (reuse, listens) in itertools.product(places, [(0, False), (1, False), (1, True)]):
        case = address, options | {"SO_REUSEADDR": reuse}, listens
        on_tcp = outcomes(False, False, *case)
        for kinds in (False, True), (True, False):
            with during(f"holder {case}; SDP for holder and rival: {kinds}"):
                check_equal(outcomes(*kinds, *case), on_tcp, "the rivals' failures")
    use_sdp(host)


@test(needs=["sdp"])
def users_conflict_as_on_tcp(a: Host) -> None:
    a.call(compare_rivals)


def race_to_listen(host: Host) -> None:
    for first_sdp, winner in itertools.product((False, True), (0, 1)):
        with during(f"SDP first: {first_sdp}, winner {winner}"), \
                socket_of(USER, first_sdp, SO_REUSEADDR=1) as first, \
                socket_of(OTHER_USER, not first_sdp, SO_REUSEADDR=1) as second:
            both = first, second
            for sock in both:
                sock.bind((host.address, PORT))
            both[winner].listen()
            with fails_with(errno.EADDRINUSE):
                both[1 - winner].listen()
            both[winner].shutdown(socket.SHUT_RD)
            both[1 - winner].listen()
    use_sdp(host)


@test(needs=["sdp"])
def first_to_listen_wins(a: Host) -> None:
    a.call(race_to_listen)


def check_kept_from_others(address: str) -> None:
    for uid, options in itertools.product((ROOT, OTHER_USER), ({}, {"SO_REUSEADDR": 1}, {"SO_REUSEPORT": 1})):
        with during(f"user {uid} with {options}"), socket_of(uid, False, **options) as rival:
            check_equal(failing_call(rival, address), "bind", "the call that failed")


def share_a_number(host: Host) -> None:
    name = host.address, PORT
    for sdp_first, options in (False, {}), (False, {"SO_REUSEADDR": 1}), (True, {"SO_REUSEPORT": 1}):
        with during(f"SDP first: {sdp_first}, TCP with {options}"):
            listeners = {True: socket_of(USER, True), False: socket_of(USER, False, **options)}
            for on_sdp in sdp_first, not sdp_first:
                listeners[on_sdp].listen_on(*name)
            for on_sdp, listener in listeners.items():
                with Stream(on_sdp).connect_to(name) as client, listener.accept_one() as server:
                    ping_pong(client, server)
                    # TIME_WAIT would keep the port.
                    server.abort()
            listeners[False].close()
            check_kept_from_others(host.address)
            listeners[True].close()
            with socket_of(OTHER_USER, False) as heir:
                heir.listen_on(*name)


@test(needs=["sdp"])
def one_user_has_both(a: Host) -> None:
    a.call(share_a_number)


def pick_ports(host: Host) -> None:
    listener = Stream().listen_on(host.address, PORT - 1)
    host.change(f"{IPV4}/ip_local_port_range", f"{PORT} {PORT + 63}")
    host.change(f"{IPV4}/ip_local_reserved_ports", f"{PORT + 16}-{PORT + 63}")
    clients = [Stream().connect_to(listener.getsockname()) for _ in range(4)]
    check(all(client.port() < PORT + 16 for client in clients), f"connects from {[it.port() for it in clients]}")
    host.change(f"{IPV4}/ip_local_port_range", f"{PORT + 100} {PORT + 163}")
    host.change(f"{IPV4}/ip_local_reserved_ports", f"{PORT + 108}-{PORT + 163}")
    holders = [Stream(sdp=False).listen_on("0.0.0.0", PORT + 100 + offset) for offset in range(4)]
    bound, unbound = [socket_of(USER, True) for _ in range(2)], [socket_of(USER, True) for _ in range(2)]
    for sock in bound:
        sock.bind((host.address, 0))
    for sock in unbound:
        sock.listen()
    check_equal(sorted(sock.port() - PORT for sock in bound + unbound), [104, 105, 106, 107],
                f"the ports beside {len(holders)} of TCP")
    for on_sdp in True, False:
        with fails_with(errno.EADDRINUSE):
            socket_of(OTHER_USER, on_sdp).bind((host.address, 0))
    Stream().bind((host.address, PORT + 110))
    host.change(f"{IPV4}/ip_unprivileged_port_start", 600)
    with acting_as(USER):
        Stream().bind((host.address, 600))
        with fails_with(errno.EACCES):
            Stream().bind((host.address, 599))


@test(needs=["sdp"])
def reserved_and_privileged(a: Host) -> None:
    a.call(pick_ports)


def ask_for_sdp_unloaded(host: Host) -> None:
    host.sdp_unload()
    for uid in USER, ROOT:
        with fails_with(errno.EAFNOSUPPORT):
            socket_of(uid, True)
    for command, status in ("rdsctl status --sdp", 1), ("sdp-run true", 0):
        found, output = host.attempt(command)
        check(found == status and "modprobe sdp" in output, f"{command} exited with {found}: {output}")
    check(not sdp.loaded(), "sdp was loaded")
    host.sdp_load()
    check_equal(host.run("sdp-run true"), "", "what sdp-run says")
    use_sdp(host)


@test(needs=["sdp", "lab"])
def administrator_loads_sdp(a: Host) -> None:
    a.call(ask_for_sdp_unloaded)

# SPDX-License-Identifier: GPL-2.0
"""An address moves to another port, a bond fails over, or a link goes down."""
import time

from lib import moving, relay, uapi
from lib.checks import SLOWDOWN, check, check_equal, during, figures, wait_for
from lib.failover import SteadyTraffic, router_after, router_before
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.operations import Target
from lib.ports import ROUTER, Bond, Ports, port_mac, two_ports
from lib.registry import test
from lib.stream_traffic import Duplex
from lib.traffic import connect, ping_pong
from lib.uapi import KIB

MOVER = {"ours": "a", "adds_connections": True}
TWO_GUESTS = ["two guests", "can add ports"]
# The CM sends a lost REQ again after 4.3 s. selftests/compare.py measures how much shorter the pause is.
CM_RETRY_SECONDS = 4 * SLOWDOWN
IDLE_TOS = 1
# With that many unanswered requests under way, the next connection probes.
REQUEST_SLOTS = 4


def await_device(host, remote, device, tos=0):
    def is_there():
        line = host.debugfs_connection(remote, tos)
        return (line["state"], line["device"]) == ("up", device)
    wait_for(is_there, f"lane {tos} to be up on {device}")


def check_pause(traffic):
    seconds = traffic.longest_pause()
    check(seconds < CM_RETRY_SECONDS, f"traffic paused for {seconds:.1f} s")
    return seconds


@test(**MOVER, needs=TWO_GUESTS)
def there_and_back(a, b):
    ports = a.call(two_ports)
    traffic, pauses = SteadyTraffic(a, b), {}
    connect(a, b, tos=IDLE_TOS)
    for port, move in (2, router_after), (1, router_before):
        with during(move.__name__):
            ports.call(move, port)
            pauses[f"{move.__name__}_s"] = check_pause(traffic)
            for remote, tos in (b.address, 0), (b.address6, 0), (b.address, IDLE_TOS):
                await_device(a, remote, f"port{port}", tos)
    check(a.count("ib_drop_address_moved") >= 6, "a connection was dropped for another reason")
    figures(**pauses, messages=traffic.finish())


def quiet_ports(host):
    """News of any neighbour ends rdma_cm's wait for another, and IPv6 brings some."""
    ports = host.call(two_ports)
    host.run("sysctl -w net.ipv6.conf.port1.disable_ipv6=1 net.ipv6.conf.port2.disable_ipv6=1")
    host.run(f"ip netns exec {ROUTER} sysctl -w net.ipv6.conf.all.disable_ipv6=1")
    return ports


def check_prompt(what, action):
    began = time.monotonic()
    action()
    seconds = time.monotonic() - began
    check(seconds < CM_RETRY_SECONDS, f"{what} took {seconds:.1f} s")


@test(**MOVER, needs=TWO_GUESTS)
def new_neighbour(a, b):
    """On a veth pair the gateway answers before rdma_cm listens for that, at most tries."""
    quiet_ports(a)
    for tos in range(1, 6):
        a.run("ip neighbour flush dev port1 nud all")
        check_prompt(f"the first connect of lane {tos}", lambda: connect(a, b, tos=tos))


@test(**MOVER, needs=[*TWO_GUESTS, "rxe", "relay"])
def new_neighbour_after_a_probe(a, b):
    """The request may need another neighbour than the probe did, as when a route has changed between them."""
    ports = quiet_ports(a)
    ports.reach("198.18.0.0/24")
    a.tune(connect_timeout_ms=600_000)
    for number in range(1, REQUEST_SLOTS + 1):
        a.socket().send((f"198.18.0.{number}", 1), b"holds a slot")
        wait_for(lambda: a.debugfs_connection(f"198.18.0.{number}").get("device") == "port1", "a request")
    source, sink = a.socket(), b.socket()
    relay.impair(delay_ms=600)
    source.send(sink.name, b"x")
    wait_for(lambda: a.count("ib_connect_probes"), "a probe")
    a.run("ip neighbour flush dev port1 nud all")
    wait_for(lambda: a.run("ip neighbour show dev port1"), "the resolution that follows the probe's answer")
    relay.heal()
    check_prompt("the connect", lambda: sink.expect(b"x"))


@test(ours="ab", needs=[*TWO_GUESTS, "rxe"])
@ksft_variants([KsftNamedVariant("ipv4", "address"), KsftNamedVariant("ipv6", "address6")])
def peer_mac(a, b, address):
    """rdma_cm reports a neighbour that does not answer as it reports a new MAC address."""
    a.call(two_ports)
    peer, ends = getattr(b, address), (a.socket(getattr(a, address)), b.socket(getattr(b, address)))
    ping_pong(*ends)
    # The peer is behind the router. The kernel asks for it like this while an address has no routes yet.
    a.run(f"ip neighbour replace {peer} dev port1 use")
    wait_for(lambda: a.run(f"ip neighbour show {peer} dev port1 nud failed"), "the solicitations to fail")
    ping_pong(*ends)
    check_equal(a.drops(peer), 0, "drops for an unanswered solicitation")
    a.run(f"ip neighbour replace {peer} dev port1 lladdr {port_mac(2)}")
    wait_for(lambda: a.count("ib_drop_address_changed"), "a drop for the new MAC address")
    ping_pong(*ends)


@test(**MOVER, needs=[*TWO_GUESTS, "regions"])
def regions(a, b):
    ports = a.call(two_ports)
    connect(a, b, tos=IDLE_TOS)
    stale, fresh = Target(b, a, 8 * KIB), Target(b, a, 8 * KIB)
    stale.register()
    stale.round_trip(8 * KIB, 1)
    stale.remote.fill(0, 8 * KIB, 3)
    ports.route(2)
    ports.move(2)
    ports.await_addresses("port2")
    # RDS_GET_MR names no peer, so the idle lane could have decided the device.
    fresh.cookie = fresh.owner.get_mr(fresh.remote.address, 8 * KIB)
    await_device(a, b.address, "port2")
    ping_pong(fresh.user, fresh.owner)
    fresh.round_trip(8 * KIB, 5)
    stale.refused(uapi.WRITE, [(0, 8 * KIB)])
    stale.remote.expect_part(0, 8 * KIB, 3)
    ping_pong(fresh.user, fresh.owner)
    fresh.round_trip(8 * KIB, 7)
    stale.owner.free_mr(stale.cookie)


@test(ours="ab", needs=[*TWO_GUESTS, "stock kernel"])
@ksft_variants([KsftNamedVariant("vlan", Ports, True), KsftNamedVariant("bond", Bond, False)])
def below(a, b, kind, vlan):
    ports = a.call(two_ports, kind, vlan)
    traffic = SteadyTraffic(a, b)
    for port in 2, 1:
        ports.call(router_after, port)
        check_pause(traffic)
    # A bond's failover also changes its MAC address, and on iWARP there is no GID to lose.
    reasons = ("address_moved", "address_changed") if kind is Bond else ("address_moved",)
    check(sum(a.count(f"ib_drop_{reason}") for reason in reasons) >= 4, "a connection was not remade")
    traffic.finish()


@test(ours="ab", needs=[*TWO_GUESTS, "own driver id"])
def back_off_ends_with_the_fault(a, b):
    """The core would wait for minutes before either end tried again."""
    ports = a.call(two_ports)
    traffic = SteadyTraffic(a, b)
    for host in a, b:
        host.change("/proc/sys/net/rds/reconnect_max_delay_ms", 3_600_000)
        host.change("/proc/sys/net/rds/reconnect_min_delay_ms", 3_600_000)
    faults = ("link_down", ports.unplug, ports.plug_in), ("no_device", ports.delete_addresses, ports.add_addresses)
    for reason, begin, end in faults:
        with during(reason):
            begin(1)
            wait_for(lambda: a.count(f"ib_drop_{reason}") >= (4 if reason == "link_down" else 2), "failed attempts")
            end(1)
            check_pause(traffic)
    traffic.finish()


@test(ours="ab", needs=[*TWO_GUESTS, "sdp"])
def tcp_streams_return_to_rdma(a, b):
    ports = a.call(two_ports)
    for host in a, b:
        host.sdp_tune(return_timeout_ms=3_600_000)
    small = {"SO_SNDBUF": 128 * KIB, "SO_RCVBUF": 128 * KIB}
    pairs = [moving.moved_pair(client, server, **small) for client, server in ((a, b), (b, a))]
    streams = [Duplex(*ends, writes=moving.WRITES, pause=0.05) for ends in pairs]
    ports.call(router_after, 2)
    wait_for(lambda: all(end.status().moves > 1 for ends in pairs for end in ends), "another move")
    for ends in pairs:
        moving.await_rdma(*ends)
    check_equal({line.get("device", "none") for line in a.sdp_sockets()} - {"none"}, {"port2"}, "the devices")
    # They would get there too once their QPs had run out of retries, but only after a long pause.
    check(a.sdp_count("drop_address_changed") >= len(pairs), "a stream did not notice that its address had moved")
    for stream in streams:
        stream.finish()

# SPDX-License-Identifier: GPL-2.0
"""Each network namespace has an SDP of its own, and can be deleted under it."""
import errno
import os

from lib import network, sdp, system, undo
from lib.checks import check, check_equal, during, fails_with, wait_for
from lib.container import NETDEV, Container, find_neighbour, ip_batch, netns_inode, set_netns_mode, two_containers
from lib.genetlink import DUMP, Netlink, family_id
from lib.host import Host
from lib.limits import ROOT, USER, acting_as
from lib.registry import test
from lib.stream import Stream
from lib.stream_traffic import (SMALL_BUFFERS, WRITES, CounterDelta, Duplex, await_no_connections, connect, join,
                                line_of, listen, ping_pong)
from lib.uapi import KIB

RXE = ["sdp", "rxe"]
PORT, IWARP_PORT = 7000, 18635
GET_CONNECTION = 2
HOST_WIDE = {"max_connections", "max_memory"}
IPV4 = "/proc/sys/net/ipv4"


def check_refused(server: Host, client: Stream, name: tuple, reason: str) -> None:
    delta = CounterDelta(server)
    with fails_with(errno.ECONNREFUSED):
        client.connect_to(name)
    check_equal(delta[f"reject_{reason}"], 1, f"reject_{reason}")


def listed(place: Host | Container) -> list[tuple[str, int]]:
    return sorted((line["state"], int(line["netns"])) for line in place.sdp_sockets())


def use_two_containers(a: Host) -> None:
    left, right = two_containers(a)
    outer, near = (place.stream().listen_on("0.0.0.0", PORT) for place in (a, left))
    with during("a port on which only other namespaces listen"):
        check_refused(a, left.stream(), (right.address, PORT), "no_listener")
    far = right.stream().listen_on("0.0.0.0", PORT)
    with fails_with(errno.EADDRINUSE):
        right.stream().bind((right.address, PORT))
    ends = left.stream().connect_to((right.address, PORT)), far.accept_one()
    bystanders = a.stream().connect_to((a.address, PORT)), outer.accept_one()

    check_equal(listed(a), [("established", netns_inode())] * 2 + [("listen", netns_inode())], "the host's list")
    for container in left, right:
        check_equal(listed(container), [("established", container.inode), ("listen", container.inode)], "a list")
    with fails_with(errno.ENOENT):
        a.sdp_reset(line_of(left, ends[0])["id"])
    a.sdp_reset()
    bystanders[0].await_event("ERR")
    Duplex(*ends, len(WRITES)).finish()

    with during("the last listener on a service id that was shared"):
        outer.close()
        far.close()
        ends = right.stream().connect_to((left.address, PORT)), near.accept_one()
        ping_pong(*ends)
    right.sdp_reset()
    ends[0].await_event("ERR")
    check_equal(ends[0].error(), "ECONNABORTED", "the error after a reset")
    ping_pong(*connect(left, right, "address6"))
    a.sdp_tune(max_connections=0)
    with fails_with(errno.ENOBUFS):
        connect(left, right)


@test(needs=RXE)
def own_devices(a: Host) -> None:
    a.call(use_two_containers)


def renew_device(device: str, netdev: str) -> None:
    network.delete_device(device)
    network.add_device(device, "rxe", netdev)


def renew_device_afterwards(host: Host) -> None:
    """One last datagram of the CM to a VLAN that has gone would fail rxe's GSI QP for good."""
    undo.later(renew_device, host.device, host.netdev)


def container_on_vlan(host: Host, vlan: int) -> Container:
    container = Container(host, f"vlan{vlan}", f"10.87.{vlan}.2")
    host.run(f"ip link add link {host.netdev} name {NETDEV} netns {container.name} type vlan id {vlan}")
    undo.later(system.attempt, f"ip -netns {container.name} link delete {NETDEV}")
    container.bring_up()
    # rxe opens its UDP port only in a namespace that has an rxe device.
    container.add_device("rxe", "lo")
    return container


def join_vlans(host: Host, vlans: tuple[int, ...]) -> None:
    undo.later(ip_batch, *(f"link delete rds_vlan{vlan}" for vlan in vlans))
    for vlan in vlans:
        ip_batch(f"link add link {host.netdev} name rds_vlan{vlan} up type vlan id {vlan}",
                 f"address add 10.87.{vlan}.1/24 dev rds_vlan{vlan}")


@test(needs=[*RXE, "stock kernel"])
def shared_device(a: Host, b: Host) -> None:
    """Two containers have VLANs of b's interface, so their requests and b's own come by one RDMA device."""
    vlans = 10, 20
    for host in a, b:
        host.call(renew_device_afterwards)
    a.call(join_vlans, vlans)
    places = [b, *(b.call(container_on_vlan, vlan) for vlan in vlans)]
    listeners = [place.stream().listen_on("0.0.0.0", PORT) for place in places]
    for place, listener in zip(places, listeners):
        a.call(find_neighbour, place.address)
        client = a.stream().connect_to((place.address, PORT))
        server = listener.accept_one()
        ping_pong(client, server)
        check_equal(line_of(place, server)["device"], b.device, "the device")
    listeners[1].close()
    check_refused(b, a.stream(), (places[1].address, PORT), "no_listener")
    ping_pong(*join(places[2], listen(a, "10.87.20.1")))


def settings() -> dict[str, int]:
    return {name: int(system.read(f"{sdp.SYSCTLS}/{name}")) for name in os.listdir(sdp.SYSCTLS)}


def check_ports(a: Host, container: Container) -> None:
    container.write(f"{IPV4}/ip_local_port_range", "5000 5001")
    container.write(f"{IPV4}/ip_local_reserved_ports", 5000)
    picked = container.stream().listen_on("0.0.0.0")
    check_equal(picked.port(), 5001, "the only port that can be picked")
    with fails_with(errno.EADDRINUSE):
        container.stream(on_sdp=False).bind(("0.0.0.0", 5001))
    Stream(sdp=False).bind(("0.0.0.0", 5001))
    container.stream().bind(("0.0.0.0", IWARP_PORT))

    container.write(f"{IPV4}/ip_unprivileged_port_start", 80)
    inner, outer = container.stream(), a.stream()
    with acting_as(USER):
        for sock, port in (inner, 79), (outer, 80):
            with fails_with(errno.EACCES):
                sock.bind(("0.0.0.0", port))
        inner.bind(("0.0.0.0", 80))
    container.write("/proc/sys/net/ipv6/bindv6only", 1)
    check_equal([place.stream(True).get("IPV6_V6ONLY") for place in (a, container)], [0, 1], "IPV6_V6ONLY")


def use_a_bare_container(a: Host) -> None:
    a.sdp_tune(send_buffer=96 * KIB)
    first, container = settings(), Container(a, "bare")
    inherited = {name: value for name, value in first.items() if name not in HOST_WIDE}
    check(HOST_WIDE < set(first), f"the host has only {first}")
    check_equal(container.inside(settings), inherited, "the settings of a new namespace")
    container.sdp_tune(receive_buffer=48 * KIB)
    check_equal(settings(), first, "the host's settings")
    a.sdp_tune(send_buffer=128 * KIB)
    with container.stream() as sock:
        check_equal((sock.get("SO_SNDBUF"), sock.get("SO_RCVBUF")), (96 * KIB, 48 * KIB), "the buffers")

    listener = listen(a)
    # A namespace with no address at all lets any be bound.
    container.inside(ip_batch, "link set lo up")
    with fails_with(errno.EADDRNOTAVAIL):
        container.stream().bind((a.address, 0))
    with fails_with(errno.ENETUNREACH):
        join(container, listener)
    with during("the host's address on lo, as any user can arrange"), fails_with(errno.ENETUNREACH):
        container.inside(ip_batch, f"address add {a.address}/32 dev lo")
        join(container, listener)
    ping_pong(*join(a, listener))
    check_ports(a, container)


@test(needs=["sdp"])
def settings_and_ports(a: Host) -> None:
    a.call(use_a_bare_container)


def delete_under_traffic(a: Host) -> None:
    left, right = two_containers(a)
    right.sdp_tune(peer_timeout_ms=500)
    orphan, unread = connect(left, right, **SMALL_BUFFERS)
    traffic = Duplex(*connect(left, right))
    traffic.advance()
    left.delete()
    traffic.advance()
    traffic.finish()

    orphan.fill()
    orphan.close()
    wait_for(lambda: [(line["orphan"], int(line["netns"])) for line in a.sdp_sockets()] == [("1", left.inode)],
             "the host to list only the closed socket of the deleted namespace")
    for user, count in (ROOT, 1), (USER, 0):
        with acting_as(user), Netlink(family_id("sdp")) as sock:
            check_equal(len(sock.ask(GET_CONNECTION, flags=DUMP)), count, f"what netlink shows user {user} of it")
    check(network.has_device(left.device), "the namespace has gone while its socket was sending")
    a.sdp_reset()
    wait_for(lambda: not any(network.has_device(end.device) for end in (left, right)),
             "the namespace to be freed, and with it the veth pair and its devices")
    unread.await_event("HUP")
    unread.close()

    a.sdp_unload()
    check(not right.inside(os.path.exists, sdp.SYSCTLS), "a namespace has settings of a module that has gone")
    a.sdp_load()
    check_equal(right.inside(settings)["peer_timeout_ms"], 30000, "a setting of a namespace older than the module")
    ping_pong(*connect(a, a))


@test(needs=RXE, tags=["sample-rxe"])
def deleted_under_traffic(a: Host) -> None:
    a.call(delete_under_traffic)


def check_cut_off(traffic: Duplex) -> None:
    near, far = traffic.outcome()
    check(near and far, f"an end was told of no error: {near}, {far}")


def move_an_interface(a: Host) -> None:
    a.sdp_tune(peer_timeout_ms=1000)
    left, right = two_containers(a)
    traffic = Duplex(*connect(left, right))
    traffic.advance()
    right.inside(system.run, f"ip link set {NETDEV} netns {left.name} name moved0")
    check_cut_off(traffic)
    await_no_connections(left, right)
    wait_for(lambda: not network.has_device(right.device), "rxe to remove the device of the interface")


@test(needs=RXE)
def interface_moves(a: Host) -> None:
    a.call(move_an_interface)


def move_devices(a: Host) -> None:
    a.sdp_tune(peer_timeout_ms=1000)
    undo.later(set_netns_mode, "shared")
    set_netns_mode("exclusive")
    left, right = two_containers(a)
    listener = listen(right)
    with during("a client whose namespace does not have its device"), fails_with(errno.ENETUNREACH):
        join(left, listener)
    a.run(f"rdma dev set {left.device} netns {left.name}")
    with during("a server whose namespace does not have its device"):
        check_refused(a, left.stream(), listener.getsockname(), "wrong_address")
    a.run(f"rdma dev set {right.device} netns {right.name}")

    traffic = Duplex(*join(left, listener))
    traffic.advance()
    with during("a device that moves"):
        right.inside(system.run, f"rdma dev set {right.device} netns {left.name}")
        check_cut_off(traffic)
    left.inside(system.run, f"rdma dev set {right.device} netns {right.name}")
    ping_pong(*join(left, listener))


@test(needs=[*RXE, "model"])
def exclusive_mode(a: Host) -> None:
    """Plain rxe gets no GSI QP after a move: see docs/driver-bugs.md."""
    a.call(move_devices)


def iwarp_listeners() -> int:
    return system.read("/proc/net/tcp").count(f":{IWARP_PORT:04X} 00000000:0000 0A")


def try_iwarp(a: Host) -> None:
    container = Container(a, "iwarp", "10.87.4.1")
    # siw would listen on the host's interface of this index, were there one.
    container.inside(ip_batch, f"link add {NETDEV} index 777 type veth peer name peer0", "link set peer0 up")
    container.bring_up()
    devices = len(os.listdir("/sys/class/infiniband"))
    container.add_device("siw")
    listener = listen(container)
    with fails_with(errno.EOPNOTSUPP):
        join(container, listener)
    check_equal(iwarp_listeners(), 0, "the host's TCP listeners, while only a container listens")
    outer = listen(a)
    check_equal(iwarp_listeners(), devices, "the host's TCP listeners")
    ping_pong(*join(a, outer))


@test(needs=["sdp", "siw"])
def iwarp_is_refused(a: Host) -> None:
    a.call(try_iwarp)

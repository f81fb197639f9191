# SPDX-License-Identifier: GPL-2.0
"""TCP's rules hold for a connection that may move, and it stays on TCP wherever RDMA would get round them."""
import collections
import contextlib
import ctypes
import errno
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from socket import IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, MSG_DONTWAIT, MSG_WAITALL, SOL_SOCKET

from lib import confinement, moving, sdp
from lib.checks import SLOWDOWN, check, check_equal, during, fails_with, wait_for
from lib.container import NETDEV, Container, ip_batch, two_containers
from lib.host import Host, one_for_each_kernel
from lib.limits import USER
from lib.pattern import check_bytes, pattern
from lib.registry import test
from lib.stream import TCP_ULP, Address, Stream
from lib.stream_traffic import ping_pong
from lib.uapi import KIB, MIB

# What does not depend on the link runs on rxe alone, which also works in a network namespace.
RXE = ["sdp", "rxe"]
STOCK = [*RXE, "stock kernel"]
SO_ATTACH_FILTER, IP_XFRM_POLICY, IP_MINTTL, IPV6_MINHOPCOUNT = 26, 17, 21, 73
TCP_MD5SIG_EXT, TCP_MD5SIG_FLAG_PREFIX, TCP_AO_ADD_KEY = 32, 1, 38
SOL_TLS, TLS_TX, TLS_RX, TLS_OVERHEAD = 282, 1, 2, 29
# A tick of a busy link, which looks at the route, comes twice a second.
RETURN_SECONDS = 2 * SLOWDOWN
OTHER = "other0"

Place = Host | Container
Pair = tuple[Stream, Stream]
Setter = Callable[[Stream], None]


def nothing(_sock: Stream) -> None:
    pass


def plain(_host: Host) -> Stream:
    return Stream(sdp=False)


def exchange(left: Stream, right: Stream, length: int = 32 * KIB) -> None:
    for source, sink in (left, right), (right, left):
        source.write_all(length)
        sink.read_all(length)


def close(*socks: Stream) -> None:
    for sock in socks:
        sock.close()


def check_moves(left: Stream, right: Stream) -> Pair:
    moving.move(left, right)
    before = [end.status().received for end in (left, right)]
    exchange(left, right)
    check_equal([end.status().received - old for end, old in zip((left, right), before)], [32 * KIB] * 2, "by RDMA")
    return left, right


class Bench:
    """A client's place and a server's, where connections move at once if they may."""

    def __init__(self, client: Place, server: Place, kernels: tuple[Host, ...] = ()) -> None:
        self.client, self.server, self.kernels = client, server, kernels or one_for_each_kernel(client, server)
        moving.move_at_once(client, server)

    def counters(self) -> collections.Counter[str]:
        return sum((collections.Counter(host.sdp_counters()) for host in self.kernels), collections.Counter())

    def connect(self, on_client: Setter = nothing, on_server: Setter = nothing, port: int = 0,
                address: str = "address") -> Pair:
        source, destination = getattr(self.client, address), getattr(self.server, address)
        client, listener = (place.tcp_stream(":" in source) for place in (self.client, self.server))
        client.call(on_client)
        listener.call(on_server)
        client.bind((source, 0))
        listener.listen_on(destination, port)
        ends = client.connect_to(listener.getsockname()), listener.accept_one()
        listener.close()
        return ends

    @contextlib.contextmanager
    def staying(self, name: str, *reasons: str) -> Iterator[list[Stream]]:
        """The block adds the two ends of a new connection, which must stay on TCP for these reasons.

        A reason may be two words, either of which will do."""
        def has_reasons() -> bool:
            ping_pong(*ends)
            return all(end.status().why in why.split() for end, why in zip(ends, reasons))
        with during(name):
            before, ends = self.counters(), []
            yield ends
            moving.await_all(has_reasons, f"the reasons to be {reasons}", *ends)
            found = [end.status().why for end in ends]
            exchange(*ends)
            for end, why in zip(ends, found):
                check_equal(tuple(end.status()), (0, 0, 0, 0, False, False, why), "the status")
            # The close counts these two, and would keep an attempt that is still ending from being counted.
            early = collections.Counter(f"stay_{why}" for why in found if why not in ("no_offer", "rule"))
            wait_for(lambda: self.counters() - before >= early, f"{dict(early)} to be counted")
            close(*ends)
            # An offer that comes before accept() is put off as `busy`.
            counted = {name: count for name, count in (self.counters() - before).items()
                       if name in ("connects", "accepts") or name.startswith("stay_") and name != "stay_busy"}
            check_equal(counted, collections.Counter(f"stay_{why}" for why in found), "the counters")

    def check_stays(self, name: str, reasons: tuple[str, str], *setters: Setter, **where: int | str) -> None:
        with self.staying(name, *reasons) as ends:
            ends += self.connect(*setters, **where)

    def check_moves(self, *setters: Setter, **where: int | str) -> None:
        """It leaves nothing that could be counted later."""
        with during("the control"):
            ends = check_moves(*self.connect(*setters, **where))
            for end in ends:
                end.setsockopt(sdp.SOL_SDP, sdp.SDP_STAY, 1)
            ping_pong(*ends)
            close(*ends)
            for host in self.client, self.server:
                wait_for(lambda: not any(line["id"] != "0" for line in host.sdp_sockets("tcp")), "it to go")

    def check_returns(self, ends: Pair, side: int, why: str, obstruct: Callable[[], object]) -> None:
        """The ends have moved, and are busy until they return. What is unread then is left for catch_up."""
        def keep_busy() -> bool:
            for end in ends:
                end.write(1000)
                with contextlib.suppress(BlockingIOError):
                    end.read(700, MSG_DONTWAIT)
            return ends[side].status().why != "none"
        with during(f"{why}, at the {('client', 'server')[side]} after a move"):
            before = self.counters()
            check(not keep_busy(), "it has returned too early")
            obstruct()
            wait_for(keep_busy, "the return", RETURN_SECONDS)
            check_equal(ends[side].status().why, why, "the reason")
            wait_for(lambda: (self.counters() - before)[f"stay_{why}"], f"stay_{why} to count")


def catch_up(left: Stream, right: Stream) -> None:
    for source, sink in (left, right), (right, left):
        sink.read_all(source.totals()[0] - sink.totals()[1])


def check_back_on_tcp(left: Stream, right: Stream) -> None:
    catch_up(left, right)
    before = [end.status()[:3] for end in (left, right)]
    exchange(left, right)
    check_equal([end.status()[:3] for end in (left, right)], before, "the bytes by RDMA, and the moves")


def connect_error(sock: Stream, name: Address) -> int:
    sock.limit_waits(0.2 * SLOWDOWN)
    with sock:
        return sock.connect_ex(name)


def nft(host: Host, chains: str) -> None:
    host.run_afterwards("nft delete table inet judge")
    host.run(["nft", f"table inet judge {{ {chains} }}"])


@test(needs=["sdp", "nftables"])
def firewall(a: Host, b: Host) -> None:
    """A rule judges TCP's packets. So one that comes after a move holds the stream up only once that returns."""
    bench, (dropped, rejected, allowed) = Bench(a, b), (moving.listen(b) for _ in range(3))
    earlier = check_moves(*moving.join(a, dropped))
    nft(b, f"chain in {{ type filter hook input priority 0; tcp dport {dropped.port()} drop; "
        f"tcp dport {rejected.port()} reject with tcp reset; }};")
    before = bench.counters()
    for listener, error in (dropped, errno.EINPROGRESS), (rejected, errno.ECONNREFUSED):
        errors = [sock.call(connect_error, listener.getsockname()) for sock in (a.call(plain), a.tcp_stream())]
        check_equal(errors, [error] * 2, "the errors without the ULP and with it")
        check_equal(listener.events(), "", "the listener's events")
    offers = [name for name in bench.counters() - before if name.startswith(("drop_", "reject_", "accepts"))]
    check_equal(offers, [], "signs of an offer")
    check_moves(*moving.join(a, allowed))

    left, right = check_moves(*earlier)
    left.setsockopt(sdp.SOL_SDP, sdp.SDP_STAY, 1)
    left.write_all(1000)
    time.sleep(0.2)
    check_equal(right.unread(), 0, "bytes that have passed the rule by TCP")
    b.run("nft delete table inet judge")
    right.read_all(1000)


@test(needs=[*RXE, "nftables"])
def behind_nat(a: Host, b: Host) -> None:
    bench = Bench(a, b)
    nft(a, f"chain out {{ type nat hook output priority -100; tcp dport 7001 dnat ip to {b.address}:7002; }}; "
        f"chain post {{ type nat hook postrouting priority 100; tcp dport 7003 snat ip to {a.address}:7100-7199; }};")
    for name, dialled, port in ("the destination", 7001, 7002), ("the source", 7003, 7003):
        listener = b.tcp_stream().listen_on(b.address, port)
        with bench.staying(name, "refused", "no_offer") as ends:
            ends += a.tcp_stream().connect_to((b.address, dialled)), listener.accept_one()
            ends[1].call(expect_port, ends[0].port())
    check_equal(b.sdp_count("reject_no_connection"), 2, "reject_no_connection")
    bench.check_moves()


def expect_port(accepted: Stream, port: int) -> None:
    """The bytes of a stream follow from its client's port."""
    accepted.send_seed, accepted.receive_seed = port + 1, port


def connect_confined(a: Host, confine: Callable[[int], None], port: int, allowed: Address,
                     forbidden: Address) -> tuple[list[int], Stream]:
    confine(port)
    return [connect_error(sock, forbidden) for sock in (plain(a), a.tcp_stream())], a.tcp_stream().connect_to(allowed)


@test(needs=STOCK)
def landlock_and_cgroup(a: Host, b: Host) -> None:
    moving.move_at_once(a, b)
    listeners = moving.listen(b), moving.listen(b)
    allowed, forbidden = (listener.getsockname() for listener in listeners)
    for confine, port, error in [(confinement.landlock_allow_only, allowed[1], errno.EACCES),
                                 (confinement.cgroup_forbid, forbidden[1], errno.EPERM)]:
        with during(confine.__name__):
            errors, client = a.start(connect_confined, confine, port, allowed, forbidden).result()
            check_equal(errors, [error] * 2, "the errors without the ULP and with it")
            check_moves(client, listeners[0].accept_one())
    check_equal(listeners[1].events(), "", "the forbidden listener's events")


def set_mark(sock: Stream, mark: int = 1) -> None:
    sock.set(SO_MARK=mark)


def set_filter(sock: Stream) -> None:
    accept_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 2**32 - 1))
    sock.setsockopt(SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(accept_all)))


def set_least_ttl(sock: Stream) -> None:
    sock.setsockopt(*(IPPROTO_IP, IP_MINTTL) if sock.family == socket.AF_INET else (IPPROTO_IPV6, IPV6_MINHOPCOUNT), 1)


def set_stay(sock: Stream, stays: int = 1) -> None:
    sock.setsockopt(sdp.SOL_SDP, sdp.SDP_STAY, stays)


def check_option(bench: Bench, setter: Setter, why: str) -> None:
    bench.check_stays(f"{setter.__name__} at the client", (why, "no_offer"), setter)
    bench.check_stays(f"{setter.__name__} at the server", ("refused", why), nothing, setter)


def check_option_after_move(bench: Bench, setter: Setter, why: str, side: int) -> Pair:
    ends = check_moves(*bench.connect())
    bench.check_returns(ends, side, why, lambda: ends[side].call(setter))
    check_back_on_tcp(*ends)
    return ends


@test(needs=RXE)
def socket_options(a: Host, b: Host) -> None:
    bench = Bench(a, b)
    for setter, why in (set_mark, "route"), (set_filter, "filter"), (set_least_ttl, "filter"), (set_stay, "rule"):
        check_option(bench, setter, why)
    check_option_after_move(bench, set_filter, "filter", 1)

    ends = check_option_after_move(bench, set_stay, "rule", 0)
    ends[0].call(set_stay, 0)
    check_moves(*ends)
    bench.check_returns(ends, 0, "route", lambda: ends[0].call(set_mark))
    check_back_on_tcp(*ends)
    ends[0].call(set_mark, 0)
    # An obstacle is looked at again after so much.
    for _ in range(MIB // (64 * KIB)):
        exchange(*ends)
    check_moves(*ends)

    for moves, end in enumerate(ends, ends[0].status().moves):
        with during("a type of service, which a QP cannot change"):
            end.set(IP_TOS=0)
            check_equal(end.status().why, "none", "the reason, after the same one")
            end.set(IP_TOS=0x20)
            check_moves(*ends)
            check_equal(end.status()[2:4], (moves + 1, moves), "moves and returns")


def any_peer() -> bytes:
    return struct.pack("H126x", socket.AF_INET)


def set_md5(sock: Stream) -> None:
    key = struct.pack("BBHi80s", TCP_MD5SIG_FLAG_PREFIX, 0, 6, 0, b"secret")
    sock.setsockopt(IPPROTO_TCP, TCP_MD5SIG_EXT, any_peer() + key)


def set_ao(sock: Stream) -> None:
    key = struct.pack("64s10x6B80s", b"hmac(sha256)", 0, 1, 1, 12, 0, 16, b"sixteen  letters")
    sock.setsockopt(IPPROTO_TCP, TCP_AO_ADD_KEY, any_peer() + key)


def set_ipsec_policy(sock: Stream) -> None:
    """A struct xfrm_userpolicy_info for incoming packets, which allows all."""
    sock.setsockopt(IPPROTO_IP, IP_XFRM_POLICY, struct.pack("40xH126x", socket.AF_INET))


def use_keys(a: Host) -> None:
    bench = Bench(*two_containers(a), (a,))
    left, right = bench.client, bench.server
    for setter in set_md5, set_ao:
        bench.check_stays(setter.__name__, ("signed", "signed"), setter, setter)

    ways = f"src {left.address} dst {right.address}", f"src {right.address} dst {left.address}"
    states = [f"xfrm state add {way} proto ah spi 256 auth hmac(sha256) 0x{'5a' * 32}" for way in ways]

    def policy(side: int, port: int, protocol: str = "ah") -> str:
        return f"xfrm policy add {ways[side]} proto tcp {('dport', 'sport')[side]} {port} dir out tmpl proto {protocol}"
    left.inside(ip_batch, *states, policy(0, 7001))
    right.inside(ip_batch, *states, policy(1, 7002))
    bench.check_stays("a policy at the client", ("ipsec", "no_offer"), port=7001)
    bench.check_stays("a policy at the server", ("refused", "ipsec"), port=7002)
    check_option(bench, set_ipsec_policy, "ipsec")

    ends = check_moves(*bench.connect(port=7003))
    bench.check_returns(ends, 1, "ipsec", lambda: right.inside(ip_batch, policy(1, 7003)))
    check_back_on_tcp(*ends)
    for drops in 1, 0:
        with during(f"a policy that has no SA yet, with xfrm_larval_drop={drops}"):
            left.write("/proc/sys/net/core/xfrm_larval_drop", drops)
            ends = check_moves(*bench.connect(port=7004 + drops))
            bench.check_returns(ends, 0, "ipsec", lambda: left.inside(ip_batch, policy(0, 7004 + drops, "esp")))
            left.inside(ip_batch, "xfrm policy flush")
            catch_up(*ends)


@test(needs=STOCK)
def ipsec_and_signatures(a: Host) -> None:
    a.call(use_keys)


def bind_to(netdev: str) -> Setter:
    return lambda sock: sock.setsockopt(SOL_SOCKET, socket.SO_BINDTODEVICE, netdev.encode())


def add_other_ways(bench: Bench, prefix: str, length: int) -> None:
    """Table 5 leads by OTHER, and table 6 by a gateway on NETDEV. Rules choose them by the server's port."""
    flags, options = ("nodad", "-6") if ":" in prefix else ("", "-4")
    for place, own, far, port in (bench.client, 1, 2, "dport"), (bench.server, 2, 1, "sport"):
        def at(network: int, host: int) -> str:
            return prefix.format(network, host)
        commands = [f"link set {OTHER} up",
                    f"address add {at(5, own)}/{length} dev {OTHER} {flags}",
                    f"address add {at(4, 10 + own)}/{length} dev {NETDEV} {flags}",
                    f"route add {at(4, far)} via {at(5, far)} table 5",
                    f"route add {at(4, far)} via {at(4, 10 + far)} table 6",
                    f"rule add ipproto tcp {port} {7050 + own} table 5",
                    f"rule add ipproto tcp {port} {7060 + own} table 6",
                    f"rule add ipproto tcp {port} 7053 table 5"]
        place.inside(lambda: ip_batch(*commands, options=options))


def use_routes(a: Host) -> None:
    bench = Bench(*two_containers(a), (a,))
    left, right = bench.client, bench.server
    for place in left, right:
        for setting in "ipv4/conf/all/rp_filter", "ipv4/conf/default/rp_filter", "ipv6/conf/default/accept_dad":
            place.write(f"/proc/sys/net/{setting}", 0)
    a.run(f"ip link add {OTHER} netns {left.name} type veth peer name {OTHER} netns {right.name}")
    add_other_ways(bench, "10.87.{}.{}", 24)
    add_other_ways(bench, "fd87:{}::{}", 64)
    for address in "address", "address6":
        with during(address):
            # The end that has no rule sees where packets come in, unless TCP has had them all from its backlog.
            bench.check_stays("the client's other interface", ("route", "route"), port=7051, address=address)
            bench.check_stays("the server's other interface", ("route refused", "route"), port=7052, address=address)
            bench.check_stays("the client's gateway", ("route", "no_offer"), port=7061, address=address)
            bench.check_stays("the server's gateway", ("refused", "route"), port=7062, address=address)
            bench.check_moves(address=address)
    bench.check_stays("a least hop count", ("filter", "no_offer"), set_least_ttl, address="address6")
    bench.check_stays("bound to another device", ("route", "route"), bind_to(OTHER), bind_to(OTHER), port=7053)
    bench.check_moves(bind_to(NETDEV), bind_to(NETDEV))
    for place, address, why in (left, "127.0.0.1", "no_device"), (right, "10.87.5.2", "no_offer"):
        listener = moving.listen(place, address)
        with bench.staying(address, "no_device", why) as ends:
            ends += left.tcp_stream().connect_to(listener.getsockname()), listener.accept_one()

    ends = check_moves(*bench.connect(port=7070))
    bench.check_returns(ends, 0, "route", lambda: left.inside(ip_batch, "rule add ipproto tcp dport 7070 table 5"))
    check_back_on_tcp(*ends)
    close(*ends)
    wait_for(lambda: not left.sdp_sockets("tcp") + right.sdp_sockets("tcp"), "the connection to go")

    left.inside(ip_batch, "link add blue up type vrf table 7", f"link set {NETDEV} master blue")
    bench.check_stays("a VRF", ("route", "no_offer"), bind_to("blue"))


@test(needs=STOCK)
def routes(a: Host) -> None:
    """In one namespace TCP would take none of them, since both addresses would be local."""
    a.call(use_routes)


def bytes_received(sock: Stream) -> int:
    """tcpi_bytes_received"""
    return struct.unpack_from("Q", sock.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 136), 128)[0]


@test(needs=["sdp"])
def plain_peer(a: Host, b: Host) -> None:
    bench, plain_listener = Bench(a, b), b.call(plain).listen_on(b.address)
    pairs = [moving.join(a, plain_listener)]
    with during("a host that takes no offers"):
        moving.await_why(pairs[0][0], "refused")
    listener = moving.listen(b)
    pairs.append(moving.join(a, plain_listener))
    moving.await_why(pairs[1][0], "refused")
    client = a.call(plain).connect_to(listener.getsockname())
    pairs.append((listener.accept_one(), client))

    asked = b.sdp_count("reject_no_connection")
    # An offer that had merely failed would be made again after 1.28 s.
    end = time.monotonic() + 1.5
    while time.monotonic() < end:
        for pair in pairs:
            exchange(*pair, 8 * KIB)
    check(asked and b.sdp_count("reject_no_connection") == asked, "the host was never asked, or was asked again")
    counters = bench.counters()
    check_equal([counters[name] for name in ("drop_rejected", "stay_refused", "accepts")], [2, 2, 0], "the counters")
    for (ours, theirs), why in zip(pairs, ("refused", "refused", "no_offer")):
        check_equal(ours.status().why, why, "the reason")
        check_equal(theirs.call(bytes_received), ours.totals()[0], "the bytes that TCP has given the peer")
        ours.close()
        check_equal(theirs.read(1), 0, "the end")
    check_moves(*moving.join(a, listener))


def become_user(_host: Host) -> None:
    os.setresuid(USER, USER, USER)


@test(needs=["sdp"])
def ordinary_user(a: Host, b: Host) -> None:
    bench = Bench(a, b)
    for host in a, b:
        host.call(become_user)
    check_moves(*bench.connect())


def use_namespaces(a: Host) -> None:
    left, right = two_containers(a)
    # Each goes with the namespace that has its other end.
    ip_batch(*(f"link add rds_{place.name} type veth peer name outer0 netns {place.name}" for place in (left, right)))
    moving.move_at_once(left)
    near, far = moving.listen(left), moving.listen(right)
    ends, backwards, outside = moving.join(left, far), moving.join(right, near), moving.join(a, moving.listen(a))
    close(near, far)
    check_moves(*ends)
    for pair in backwards, outside:
        exchange(*pair)
        check_equal(pair[0].status().why, "short", "the reason, by another namespace's setting")
    for place, socks in (left, (ends[0], backwards[1])), (right, (ends[1], backwards[0])), (a, outside):
        check_equal(sorted(line["local"] for line in place.sdp_sockets("tcp")),
                    sorted(f"{place.address}:{sock.port()}" for sock in socks), "a namespace's list")
    with fails_with(errno.ENOENT):
        a.sdp_return(moving.id_of(left, ends[0]))
    a.sdp_return()
    a.sdp_reset()
    close(*backwards)

    def remaining() -> list[bool]:
        return [os.path.exists(f"/sys/class/net/rds_{place.name}") for place in (left, right)]
    left.delete()
    right.delete()
    check_moves(*ends)
    check_equal((ends[0].status().returns, remaining()), (0, [True, True]), "returns, and the namespaces")
    close(*ends)
    wait_for(lambda: not any(remaining()), "both namespaces to be freed")


@test(needs=RXE)
def namespaces(a: Host) -> None:
    a.call(use_namespaces)


def set_tls(sock: Stream) -> None:
    sock.setsockopt(IPPROTO_TCP, TCP_ULP, b"tls")


def set_tls_key(sock: Stream, direction: int, record: int = 0) -> None:
    """TLS 1.2 with AES-128-GCM."""
    sock.setsockopt(SOL_TLS, direction, struct.pack("HH", 0x0303, 51) + pattern(3, 28) + record.to_bytes(8))


def tls_record(_host: Host, data: bytes) -> bytes:
    """What a TLS library would send."""
    with Stream(sdp=False).listen_on("127.0.0.1") as listener, Stream(sdp=False) as sender:
        set_tls(sender.connect_to(listener.getsockname()))
        set_tls_key(sender, TLS_TX)
        sender.send(data)
        with listener.accept_one() as receiver:
            return receiver.recv(len(data) + TLS_OVERHEAD, MSG_WAITALL)


@test(needs=STOCK)
def kernel_tls(a: Host, b: Host) -> None:
    bench = Bench(a, b)
    a.sdp_tune(move_after_bytes=16 * KIB)
    early = bench.connect()
    for end in early:
        end.call(set_tls)
        for direction in TLS_TX, TLS_RX:
            end.call(set_tls_key, direction)
    exchange(*early)
    check(early[1].call(bytes_received) >= 32 * KIB + 2 * TLS_OVERHEAD, "TCP has not carried TLS records")
    check_equal(dict(bench.counters()), {"stay_ulp": 2}, "the counters")

    moving.move_at_once(a)
    left, right = check_moves(*bench.connect())
    for sock in a.call(plain), left:
        with fails_with(errno.ENOENT):
            sock.setsockopt(IPPROTO_TCP, TCP_ULP, b"unknown")
    check_equal(check_moves(left, right)[0].status().returns, 0, "returns, after an unknown ULP")

    secret, before = pattern(4, 9000), right.status().received
    record = a.call(tls_record, secret)
    left.write_all(100)
    left.send(record)
    wait_for(lambda: right.status().received - before == 100 + len(record), "the bytes to arrive by RDMA")
    right.call(set_tls)
    right.read_all(100)
    for direction in TLS_TX, TLS_RX:
        right.call(set_tls_key, direction)
    check_bytes(right.recv(len(secret), MSG_WAITALL), secret, "a record that came by RDMA")
    left.call(set_tls)
    left.call(set_tls_key, TLS_TX, 1)
    left.call(set_tls_key, TLS_RX)
    exchange(left, right)
    check_equal(bench.counters()["stay_ulp"], 4, "stay_ulp")

    close(*early, left, right)
    start = time.monotonic()
    for host in bench.kernels:
        host.sdp_unload()
    check(time.monotonic() - start < 5 * SLOWDOWN, "closed sockets have held the module for long")
    for host in bench.kernels:
        host.sdp_load()
    moving.moved_pair(a, b)

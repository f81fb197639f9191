# SPDX-License-Identifier: GPL-2.0
"""States, addresses, ports and options."""
import os
import socket
import struct
from socket import MSG_WAITALL, SHUT_RDWR, SHUT_WR

from lib.differential import SAME, Trial

from .common import BAD_POINTER, sockaddr, try_everything

NOBODY = 65534
SO_PEEK_OFF, SO_ZEROCOPY = 42, 60


def each_state(t: Trial) -> None:
    sock = t.socket()
    t.see(sock.getsockname)
    try_everything(t, sock)
    t.see(sock.send, b"x")
    t.see(t.socket().shutdown, SHUT_RDWR)
    sock.bind((t.address, 0))
    try_everything(t, sock)
    t.see(sock.bind, (t.address, 0))
    sock.listen(4)
    try_everything(t, sock)
    t.see(sock.send, b"x")
    t.see(sock.listen, 8)
    t.see(sock.connect, sock.getsockname())
    client, server = t.join(sock)
    for end in client, server:
        try_everything(t, end)
        t.see(end.listen, 1)
        t.see(end.bind, (t.address, 0))
        t.see(end.connect, sock.getsockname())
    t.note((client.getsockname() == server.getpeername(), client.getpeername() == server.getsockname()))
    t.see(client.sendto, b"the address is ignored", (t.address, 9))
    t.see(server.recvfrom, 22, MSG_WAITALL)
    for end in client, server:
        end.shutdown(SHUT_WR)
        t.settle(client, server)
    for end in client, server:
        try_everything(t, end)
        t.see(end.shutdown, SHUT_RDWR)


def bad_addresses(t: Trial) -> None:
    good = sockaddr(socket.AF_INET, t.address, 9)
    for call in "bind", "connect":
        t.context = call
        for length in 0, 1, 8, 15, 129:
            t.see(t.socket().raw, call, good.ljust(129), length)
        t.see(t.socket().raw, call, sockaddr(socket.AF_UNIX, t.address, 9), 16)
        t.see(t.socket().raw, call, BAD_POINTER, 16)
        t.see(t.socket(ipv6=True, IPV6_V6ONLY=0).raw, call, struct.pack("H26x", socket.AF_INET6), 23)
    t.context = ""
    t.see(t.socket().bind, ("192.0.2.99", 0))
    t.see(t.socket(ipv6=True).bind, ("2001:db8::99", 0))
    t.see(t.socket(ipv6=True).bind, ("fe80::1", 0))
    t.see(t.socket(ipv6=True, IPV6_V6ONLY=1).bind, (f"::ffff:{t.address}", 0))
    t.see(t.socket(ipv6=True, IPV6_V6ONLY=1).connect, (f"::ffff:{t.address}", 9))
    t.see(t.socket().connect, ("224.0.0.1", 9))
    t.see(t.socket().connect, (t.address, 0))
    for address in "127.0.0.1", "::1":
        listener = t.socket(":" in address).listen_on(address)
        t.see(t.socket(":" in address).connect, listener.getsockname(), sdp="ENETUNREACH")


def port_conflicts(t: Trial) -> None:
    """Every pair of kinds of bind, with and without SO_REUSEADDR and a listener."""
    kinds = [("0.0.0.0", {}), (t.address, {}), ("127.0.0.1", {}), ("::", {"IPV6_V6ONLY": 0}),
             ("::", {"IPV6_V6ONLY": 1}), (t.address6, {}), (f"::ffff:{t.address}", {"IPV6_V6ONLY": 0})]
    # Below the ephemeral ports, which other connections may have.
    port = 20000
    for first, first_options in kinds:
        for reuse, listens in ((0, 0), False), ((1, 0), False), ((1, 1), False), ((1, 1), True):
            with t.socket(":" in first, SO_REUSEADDR=reuse[0], **first_options) as holder:
                holder.bind((first, port))
                if listens:
                    holder.listen()
                for second, options in kinds:
                    t.context = f"{first} {first_options} then {second} {options}, reuse {reuse}, listening {listens}"
                    with t.socket(":" in second, SO_REUSEADDR=reuse[1], **options) as rival:
                        t.see(rival.bind, (second, port))
    t.context = ""
    twins = t.socket(SO_REUSEADDR=1), t.socket(SO_REUSEADDR=1)
    for twin in twins:
        twin.bind((t.address, port))
    for twin in twins:
        t.see(twin.listen)


def ports_of_connections(t: Trial) -> None:
    with open("/proc/sys/net/ipv4/ip_local_port_range") as file:
        lowest, highest = map(int, file.read().split())
    unbound = t.socket()
    unbound.listen()
    t.note((unbound.getsockname()[0], lowest <= unbound.port() <= highest))
    client, _ = t.join(unbound, (t.address, unbound.port()))
    t.note((client.getsockname()[0], lowest <= client.port() <= highest))
    t.see(t.socket().bind, client.getsockname())
    for reuse in 0, 1:
        with t.listener(SO_REUSEADDR=reuse) as listener:
            name = listener.getsockname()
            t.join(listener)
        t.see(t.socket(SO_REUSEADDR=reuse).listen_on, *name, sdp=SAME if reuse else "a socket")
    bound = t.socket()
    bound.bind(("0.0.0.0", 0))
    port = bound.port()
    bound.connect_to((t.address, unbound.port()))
    t.note((bound.getsockname() == (t.address, port), t.keep(unbound.accept_one()).getpeername() == (t.address, port)))
    os.seteuid(NOBODY)
    try:
        for port in 80, 1023, 1024:
            t.see(t.socket().bind, (t.address, port))
        t.see(t.pair()[0].write, 1)
    finally:
        os.seteuid(0)
    t.see(t.socket().bind, (t.address, 80))


def families(t: Trial) -> None:
    targets = t.address, t.address6, f"::ffff:{t.address}"
    for address, options in [("0.0.0.0", {}), ("::", {"IPV6_V6ONLY": 0}), ("::", {}), ("::", {"IPV6_V6ONLY": 1}),
                             *((target, {}) for target in targets), ("127.0.0.1", {})]:
        listener = t.socket(":" in address, **options).listen_on(address)
        for target in targets:
            t.context = f"{target} to {address} {options}"
            with t.socket(":" in target) as client:
                if t.see(client.connect_to, (target, listener.port())) == "a socket":
                    with listener.accept_one() as server:
                        t.note([name()[0] for end in (client, server) for name in (end.getsockname, end.getpeername)])
                        client.write(100)
                        t.see(server.read, 100, MSG_WAITALL)
        t.see(listener.close)
    t.context = ""
    t.see(t.socket(ipv6=True).listen_on("::").set, IPV6_V6ONLY=1)


def options(t: Trial) -> None:
    values = {"SO_REUSEADDR": [1], "SO_KEEPALIVE": [1], "SO_OOBINLINE": [1], "SO_RCVLOWAT": [0, 100],
              "SO_SNDBUF": [0, 50000], "SO_RCVBUF": [0, 50000], "TCP_NODELAY": [0, 5], "TCP_CORK": [1, 0],
              "TCP_KEEPIDLE": [0, 32768, 30], "TCP_KEEPINTVL": [0, 32768, 5], "TCP_KEEPCNT": [0, 128, 3],
              "IP_TOS": [-1, 0x13, 0x20]}
    listener = t.socket()
    for name, tried in values.items():
        t.context = name
        if not name.endswith("BUF"):
            t.see(listener.get, name)
        for value in tried:
            t.see(listener.set, **{name: value})
            t.see(listener.get, name)
    _, server = t.join(listener.listen_on(t.address))
    for t.context in values:
        t.see(server.get, t.context)
    t.context = ""
    six = t.socket(ipv6=True, IPV6_V6ONLY=0)
    for value in -2, 256, -1, 0x20:
        t.see(six.set, IPV6_TCLASS=value)
        t.see(six.get, "IPV6_TCLASS")
    t.see(server.get, "SO_TYPE")
    t.see(server.setsockopt, socket.IPPROTO_TCP, socket.TCP_NODELAY, b"\1")
    t.see(server.getsockopt, socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    t.see(server.raw, "setsockopt", socket.IPPROTO_TCP, socket.TCP_NODELAY, BAD_POINTER, 4)
    t.see(server.setsockopt, socket.IPPROTO_TCP, 999, 1)
    t.see(server.getsockopt, socket.IPPROTO_TCP, 999)
    t.see(server.setsockopt, 999, 1, 1)
    t.note(server.get("TCP_MAXSEG") > 500)
    t.see(server.set, TCP_QUICKACK=1, sdp="ENOPROTOOPT")
    t.see(server.set, IP_TTL=9, sdp="ENOPROTOOPT")
    t.see(server.get, "SO_DOMAIN", sdp=27)
    for option in socket.SO_REUSEPORT, SO_ZEROCOPY, SO_PEEK_OFF:
        t.see(t.socket().setsockopt, socket.SOL_SOCKET, option, 1, sdp="ENOTSUP")


SCRIPTS = [each_state, bad_addresses, port_conflicts, ports_of_connections, families, options]

# SPDX-License-Identifier: GPL-2.0
"""Connecting, accepting, and sharing a descriptor."""
import os
import signal
import socket
from socket import MSG_DONTWAIT, MSG_WAITALL, SHUT_RD, SHUT_RDWR, SHUT_WR

from lib.checks import wait_for
from lib.children import in_child, kill
from lib.differential import Trial, outcome
from lib.host import interface_of
from lib.network import link_of
from lib.stream import Blocked, Stream

from .common import handling, sockaddr, try_everything

UNSPECIFIED = bytes(16)


def connecting(t: Trial) -> None:
    listener, nowhere = t.listener(), t.unused_name()
    name = listener.getsockname()
    sock = t.socket()
    t.see(sock.connect, nowhere)
    try_everything(t, sock)
    t.see(sock.connect_to, name)
    t.settle(listener, sock)
    t.keep(listener.accept_one())
    t.settle(listener)
    sock = t.socket().blocking(False)
    t.see(sock.connect, name)
    sock.await_event("OUT")
    t.settle(sock, listener)
    t.see(sock.error)
    t.see(sock.connect, name)
    t.see(sock.connect, name)
    t.see(os.get_blocking, t.keep(listener.blocking(False).accept_one()).fileno())
    for t.context, learn in {"SO_ERROR": Stream.error, "connect": lambda sock: sock.connect(nowhere),
                             "read": lambda sock: sock.read(1), "write": lambda sock: sock.write(1)}.items():
        sock = t.socket().blocking(False)
        t.see(sock.connect, nowhere)
        sock.await_event("OUT")
        t.settle(sock)
        t.see(learn, sock)
        t.settle(sock)
        t.see(sock.error)
        t.see(sock.connect, name)
    t.context = "dissolving"
    t.see(t.pair()[0].raw, "connect", UNSPECIFIED, 16, sdp="EAFNOSUPPORT")


def accepting(t: Trial) -> None:
    listener = t.listener()
    name = listener.getsockname()
    waiting = Blocked(listener, "accept_one")
    t.socket().connect_to(name)
    t.see(lambda: t.keep(waiting.result()))
    for t.context, end in {"close": Stream.close, "abort": Stream.abort}.items():
        client = t.socket().connect_to(name)
        listener.await_event("IN")
        client.write(100)
        # An abort discards what has not arrived.
        wait_for(lambda: client.unsent() == 0, "the bytes to arrive")
        end(client)
        server = t.keep(listener.accept_one())
        t.settle(server)
        for _ in range(3):
            t.see(server.read, 1000)
    t.context = ""
    client = t.socket().connect_to(name)
    t.settle(listener)
    listener.close()
    t.settle(client)
    t.see(client.read, 1)
    t.see(t.socket().connect, name)
    listener = t.socket().listen_on(t.address, 20001)
    waiting = Blocked(listener, "accept_one")
    t.see(listener.shutdown, SHUT_WR)
    t.see(listener.shutdown, SHUT_RD)
    t.see(waiting.result)
    t.settle(listener)
    t.see(t.socket().connect, (t.address, 20001))
    t.see(listener.listen)
    t.see(t.join(listener)[0].write, 1)


def full_backlog(t: Trial) -> None:
    """A connect beyond it waits, and succeeds when there is room."""
    listener = t.listener(backlog=1)
    name = listener.getsockname()
    for _ in range(2):
        t.socket().connect_to(name)
    t.settle(listener)
    late, given_up = t.socket(), t.socket()
    late.limit_waits(0.3)
    t.see(late.connect, name)
    t.see(late.blocking(False).connect, name)
    t.note((late.events(), late.state()))
    t.see(late.write, 1)
    t.see(late.read, 1)
    t.see(late.getpeername)
    with handling(signal.SIGUSR1):
        raw_name = sockaddr(socket.AF_INET, *name)
        call = Blocked(given_up, "raw", "connect", raw_name, 16)
        call.signal(signal.SIGUSR1)
        t.see(call.result)
    t.see(given_up.shutdown, SHUT_RDWR)
    given_up.close()
    for _ in range(2):
        t.keep(listener.accept_one())
    late.await_event("OUT")
    t.see(late.error)
    peer = outcome(t.keep(listener.accept_one()).getpeername)
    if t.on_sdp and link_of(interface_of("a").device) == "siw" and peer != late.getsockname():
        # On iWARP the request that was given up is accepted, if it was on its way.
        peer = t.keep(listener.accept_one()).getpeername()
    t.note(peer == late.getsockname())


def shared_descriptors(t: Trial) -> None:
    left, right = t.pair()
    copy = t.keep(Stream(fd=os.dup(left.fileno())))
    left.close()
    copy.send(b"dup")
    t.settle(right)
    t.see(lambda: os.waitpid(in_child(lambda: copy.send(b"child")), 0)[1])
    t.settle(right)
    t.see(right.recv, 100)
    child = in_child(signal.pause)
    copy.close()
    t.see(right.recv, 100, MSG_DONTWAIT)
    kill(child)
    t.see(right.recv, 100)
    listener = t.listener()
    children = [in_child(lambda: listener.accept_one().write(1000)) for _ in range(3)]
    for _ in children:
        t.see(t.socket().connect_to(listener.getsockname()).read, 2000, MSG_WAITALL)
    t.note([os.waitpid(child, 0)[1] for child in children])


SCRIPTS = [connecting, accepting, full_backlog, shared_descriptors]

# SPDX-License-Identifier: GPL-2.0
"""Allocations fail in host a's kernel. A call or a connection may fail, but never with wrong or missing bytes."""
import errno
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from lib.checks import SLOWDOWN, check, fails_with, figures, wait_for
from lib.failing_allocations import ALLOCATORS, ENDLESS, Injector, failing, repeat_until_failed
from lib.host import Host
from lib.ksft import ksft_variants
from lib.registry import test
from lib.stream import Stream
from lib.stream_traffic import WRITES, Duplex, await_no_connections, connect, exchange, listen, try_to_join
from lib.uapi import KIB

FAILING = {"needs": ["sdp", "failslab"], "tags": ["sample-rxe"]}
MODULES = "sdp", "rdma_ulp"
NO_MEMORY = errno.ENOMEM, errno.ENOBUFS


def retrying(call: Callable[..., Any], *args: Any) -> Any:
    while True:
        try:
            return call(*args)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise


def retry_on_enomem(sock: Stream) -> None:
    """Such a read must have moved nothing, or the stream's bytes come out wrong. A write must wait for memory."""
    sock.recv = functools.partial(retrying, sock.recv)


def converse(left: Stream, right: Stream, writes: Sequence[int]) -> bool:
    """Returns whether the connection survived."""
    for end in left, right:
        end.call(retry_on_enomem)
    return not any(Duplex(left, right, len(writes), writes).outcome())


@test(**FAILING)
@ksft_variants(ALLOCATORS)
def while_connecting(a: Host, b: Host, allocator: str) -> None:
    injector = a.call(Injector, allocator, "sdp")
    listeners = listen(a), listen(b)
    directions = itertools.cycle(zip((b, a), listeners))

    def connect_once() -> None:
        try:
            ends = try_to_join(*next(directions))
        except OSError as error:
            # The socket layer says ENFILE when it cannot allocate a socket.
            check(error.errno in (*NO_MEMORY, errno.ENFILE), f"socket or accept failed with {error}")
            return
        if ends:
            converse(*ends, [100])
    repeat_until_failed(injector, MODULES, 20 if allocator == "failslab" else 6, connect_once)
    for listener in listeners:
        listener.close()
    exchange(a, b)


@test(**FAILING)
@ksft_variants(ALLOCATORS)
def under_traffic(a: Host, b: Host, allocator: str) -> None:
    injector, survived = a.call(Injector, allocator, "sdp"), []
    repeat_until_failed(injector, MODULES, 40, lambda *ends: survived.append(converse(*ends, WRITES)), times=20,
                        prepare=lambda: connect(a, b))
    figures(connections=len(survived), survived=sum(survived))
    await_no_connections(a, b)
    exchange(a, b)


def queue_pairs(host: Host) -> int:
    return host.rdma_resources()[f"{host.device} qp"]


@test(**FAILING)
def while_closing(a: Host, b: Host) -> None:
    """With no memory at all, a listener and connections in each state close, and their peers are told."""
    injector, queue_pairs_before = a.call(Injector, "failslab", "sdp"), queue_pairs(a)
    for host in a, b:
        # The CM cannot allocate its DREQ either, and the other end then waits this long.
        host.sdp_tune(close_timeout_ms=500 * SLOWDOWN)
    for module in MODULES:
        listener = listen(a)
        idle, aborted, unread = (connect(a, b) for _ in range(3))
        unread[1].write_all(20 * KIB)
        wait_for(lambda: unread[0].unread() == 20 * KIB, "the bytes to arrive")
        unaccepted, late = b.stream().connect_to(listener.getsockname()), a.stream()
        listener.await_event("IN")
        far_listener = listen(b)
        with failing(injector, module, 100, ENDLESS):
            with fails_with(*NO_MEMORY):
                late.connect(far_listener.getsockname())
            check(injector.failures(), "the connect failed for another reason")
            aborted[0].abort()
            for sock in idle[0], unread[0], listener, late, far_listener:
                sock.close()
            for sock in idle[1], aborted[1], unread[1], unaccepted:
                sock.await_event("RDHUP")
                sock.close()
            # Reading our debugfs files takes memory.
            wait_for(lambda: queue_pairs(a) == queue_pairs_before, "the QPs to be destroyed")
        await_no_connections(a, b)
    exchange(a, b)

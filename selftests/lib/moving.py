# SPDX-License-Identifier: GPL-2.0
"""TCP connections whose bytes may move to RDMA."""
import contextlib
from collections.abc import Callable, Iterator

from .checks import PATIENCE, wait_for
from .host import Host, one_for_each_kernel
from .stream import Stream
from .uapi import KIB

# No write is so long that a stream could not move for much of a test.
WRITES = (1, 100, 64 * KIB, 3, 5000, 200 * KIB, 113)
ROCE_PORT, IWARP_PORT = 4791, 18635


def move_at_once(*hosts: Host) -> None:
    for host in hosts:
        host.sdp_tune(move_after_bytes=0)


def listen(host: Host, address: str = "address", **options: int) -> Stream:
    """The address is a literal one, or the name of one of the host's."""
    address = getattr(host, address) if address.isidentifier() else address
    return host.tcp_stream(":" in address, **options).listen_on(address)


def join(host: Host, listener: Stream, **options: int) -> tuple[Stream, Stream]:
    """A connection from the host's own RDMA address. It may not have moved yet."""
    name = listener.getsockname()
    client = host.tcp_stream(":" in name[0], **options)
    client.bind((host.address6 if ":" in name[0] else host.address, 0))
    return client.connect_to(name), listener.accept_one()


def await_all(condition: Callable[[], object], what: str, *socks: Stream, seconds: float = PATIENCE) -> None:
    try:
        wait_for(condition, what, seconds)
    except Exception as error:
        error.add_note(", ".join(str(sock.status()) for sock in socks))
        raise


def move(left: Stream, right: Stream) -> None:
    """Sends bytes beside the checked streams, which must have been read, until both directions are on RDMA."""
    def has_moved() -> bool:
        for one, other in (left, right), (right, left):
            one.send(b".")
            other.recv(1)
        return all(status.sending and status.receiving for status in (left.status(), right.status()))
    await_all(has_moved, "both directions to move", left, right)


def moved_pair(a: Host, b: Host, address: str = "address", **options: int) -> tuple[Stream, Stream]:
    """It sets move_after_bytes to 0."""
    move_at_once(a, b)
    listener = listen(b, address, **options)
    ends = join(a, listener, **options)
    listener.close()
    move(*ends)
    return ends


def await_why(sock: Stream, *reasons: str) -> None:
    await_all(lambda: sock.status().why in reasons, f"the reason to be {' or '.join(reasons)}", sock)


def await_tcp(*socks: Stream) -> None:
    await_all(lambda: all(sock.status().why != "none" for sock in socks), "the return to TCP", *socks)


def await_rdma(*socks: Stream, seconds: float = PATIENCE) -> None:
    """Waits until each receives more by RDMA."""
    before = [sock.status().received for sock in socks]

    def has_received() -> bool:
        statuses = [sock.status() for sock in socks]
        return all(status.receiving and status.received > old for status, old in zip(statuses, before))
    await_all(has_received, "bytes by RDMA", *socks, seconds=seconds)


def id_of(host: Host, sock: Stream) -> str:
    (line,) = (line for line in host.sdp_sockets("tcp") if line["local"].endswith(f":{sock.port()}"))
    return line["id"]


@contextlib.contextmanager
def rdma_blocked(a: Host, b: Host) -> Iterator[None]:
    """Drops the packets of SDP's RDMA connections as they arrive, and no others."""
    matches = f"udp dport {ROCE_PORT}", f"tcp dport {IWARP_PORT}", f"tcp sport {IWARP_PORT}"
    rules = "".join(f"{match} drop; " for match in matches)
    for host in one_for_each_kernel(a, b):
        host.run_afterwards("nft delete table inet stall")
        host.run(["nft", f"table inet stall {{ chain in {{ type filter hook input priority 0; {rules}}}; }}"])
    yield
    for host in one_for_each_kernel(a, b):
        host.run("nft delete table inet stall")

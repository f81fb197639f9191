# SPDX-License-Identifier: GPL-2.0
"""TCP connections whose bytes may move to RDMA."""
from .checks import wait_for
from .host import Host
from .stream import Stream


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


def move(left: Stream, right: Stream) -> None:
    """Sends bytes beside the checked streams, which must have been read, until both directions are on RDMA."""
    def has_moved() -> bool:
        for one, other in (left, right), (right, left):
            one.send(b".")
            other.recv(1)
        return all(status.sending and status.receiving for status in (left.status(), right.status()))
    try:
        wait_for(has_moved, "both directions to move")
    except Exception as error:
        error.add_note(f"{left.status()}, {right.status()}")
        raise


def moved_pair(a: Host, b: Host, address: str = "address", **options: int) -> tuple[Stream, Stream]:
    """It sets move_after_bytes to 0."""
    move_at_once(a, b)
    listener = listen(b, address, **options)
    ends = join(a, listener, **options)
    listener.close()
    move(*ends)
    return ends


def await_why(sock: Stream, *reasons: str) -> None:
    try:
        wait_for(lambda: sock.status().why in reasons, f"the reason to be {' or '.join(reasons)}")
    except Exception as error:
        error.add_note(str(sock.status()))
        raise

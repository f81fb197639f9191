# SPDX-License-Identifier: GPL-2.0
"""Installing other modules in a guest of the lab, and changing to them while the peer goes on sending."""
import contextlib
import json
import os
import struct

from . import module, network, sdp, undo
from .checks import check, check_equal
from .host import interface_of
from .pattern import check_bytes
from .remote import Job
from .traffic import END, SHORT_QUEUE, exchange, numbered, seeds, send_stream

TREE = f"/lib/modules/{os.uname().release}"
C_CHOICE = "/etc/modprobe.d/zz-rds-c.conf"
# Each has room for its number, and two rounds of them overflow a SHORT_QUEUE.
SIZES = 64, 4097, 8, 20000, 70000


def loaded_kind(_host=None):
    """Like module.kind, without the seconds that the symbols take."""
    if not module.loaded():
        return None
    return "rust" if os.path.exists(f"{module.PARAMETERS}/poll_mode") else "c"


def restore(kind, interfaces):
    """Puts back the module that the guest was booted with."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(C_CHOICE)
    if kind == loaded_kind() == "c":
        return
    if sdp.loaded():
        sdp.evict()
    # As in `rdsctl switch`, the C module's connections must be off their devices.
    in_the_way = interfaces if loaded_kind() == "c" else []
    links = {it: network.link_of(it.device) for it in in_the_way if network.has_device(it.device)}
    for interface in links:
        network.delete_device(interface.device)
    for name in "rds_rdma", "rdma_ulp":
        if module.loaded(name):
            module.unload(name)
    for interface, link in links.items():
        network.add_device(interface.device, link, interface.netdev)
    module.load({})


def restore_afterwards(host):
    undo.later(restore, host.module, [interface_of(role) for role in (host.role if "ROLE" in os.environ else "ab")])


def mount(host, source, target):
    # Lazily, as a module's file may still be open.
    host.run_afterwards(f"umount --lazy {target}")
    host.run(f"mount --bind {source} {target}")


def install(host, directory):
    """Puts these modules in the place of ours. They must have the same dependencies."""
    mount(host, directory, f"{TREE}/updates")


def switch(host, *arguments):
    return json.loads(host.run(["rdsctl", "--json", "switch", *arguments]))


def refused(host, arguments, *causes):
    status, said = host.attempt(f"rdsctl switch {arguments}")
    check(status == 1 and all(cause in said for cause in causes), f"switch {arguments} gave {status}: {said}")


def receive_rest(sock, sender, seed, earliest):
    """Checks a stream from whichever message comes first, to its end or until stopped. Returns the next number."""
    job, number = Job.current(), None
    while not job.stopping.is_set():
        message = sock.receive()
        check_equal(message.sender, sender, "sender")
        if message.data.startswith(END):
            check_equal(number, int(message.data[len(END):]), "messages sent")
            break
        if number is None:
            (number,) = struct.unpack_from("<I", message.data)
            check(number >= earliest, f"message {number} came again")
        check_bytes(message.data, numbered(seed, number, SIZES[number % len(SIZES)]), f"message {number}")
        number += 1
        job.progress += 1
    return number


@contextlib.contextmanager
def program_restarted(host, peer):
    """The host's program is stopped for the block. The peer's sends to it throughout, on one socket.

    Only the messages that find no socket may be missing. Afterwards the same sockets carry traffic both ways."""
    source, sink, seed = peer.socket(send_buffer=SHORT_QUEUE), host.socket(), next(seeds)
    sender = source.start(send_stream, sink.name, seed, SIZES, None, 0.02)
    receiver = sink.start(receive_rest, source.name, seed, 0)
    receiver.reach(len(SIZES))
    received = receiver.stop()
    check_equal(receiver.done_so_far(), received, "messages received")
    sink.close()
    # By then all that the program has read is acknowledged.
    sender.reach(received + 3 * len(SIZES))
    yield
    sink = host.socket(port=sink.name[1])
    receiver = sink.start(receive_rest, source.name, seed, received)
    receiver.reach(len(SIZES))
    check_equal(sender.stop(), receiver.result(), "the end of the stream")
    exchange(source, sink)
    source.close()
    sink.close()

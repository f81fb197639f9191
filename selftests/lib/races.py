# SPDX-License-Identifier: GPL-2.0
"""Making both ends connect at once."""
from .checks import check_equal
from .traffic import ping_pong


def send_on_each(host, socks, to):
    for sock in socks:
        sock.send(to, b"first")


def send_first_from_both(a, b, lanes, meanwhile=lambda: None):
    """Both hosts send the first message of each lane at the same moment."""
    sinks = a.socket(), b.socket()
    sources = [[host.socket(tos=tos) for tos in lanes] for host in (a, b)]
    jobs = a.start(send_on_each, sources[0], sinks[1].name), b.start(send_on_each, sources[1], sinks[0].name)
    meanwhile()
    for job in jobs:
        job.result()
    for sink, senders in zip(sinks, sources[::-1]):
        found = sorted(sink.expect(b"first").sender for _ in lanes)
        check_equal(found, sorted(sock.name for sock in senders), "senders")
    for left, right in zip(*sources):
        ping_pong(left, right)
    ping_pong(*sinks)

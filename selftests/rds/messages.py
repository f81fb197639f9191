# SPDX-License-Identifier: GPL-2.0
"""Messages of every size, and the ways of reading them."""
import errno
import socket

from lib.checks import check, check_equal, fails_with, figures, rounds, wait_for
from lib.pattern import check_bytes, pattern
from lib.registry import test
from lib.traffic import END, Flow, connect, exchange, numbered, ping_pong
from lib.uapi import KIB, MIB, PAGE


@test()
def sizes(a, b):
    edges = (1, 32, 48, 80, 256, 512, 4 * KIB - 48, 4 * KIB, 8 * KIB, 16 * KIB, 32 * KIB, 64 * KIB)
    exchange(a.socket(), b.socket(), [edge + step for edge in edges for step in (-1, 0, 1)] + [MIB - 1, MIB])


@test()
def page_edges(a, b):
    """The core packs short payloads into shared pages, so rising sizes start at ever different offsets."""
    exchange(*connect(a, b), [*range(1, 200), *range(PAGE - 70, PAGE + 70), *range(2 * PAGE - 20, 2 * PAGE + 20)])


@test()
def two_way(a, b):
    figures(messages=exchange(*connect(a, b), count=rounds(300)))


@test()
def small_burst(a, b):
    """More than any ring holds, sent before anything is read."""
    flow = Flow(*connect(a, b), [64, 8, 200], rounds(3000), reading=False)
    flow.sender.result()
    flow.start_reading()
    flow.finish()


@test()
def many_sockets(a, b):
    ends = [(a.socket(), b.socket()) for _ in range(6)]
    flows = [Flow(*pair[::way], [100, 9000, 0, 4096], rounds(24)) for pair in ends for way in (1, -1)]
    for flow in flows:
        flow.finish()


@test()
def too_long(a, b):
    left, right = connect(a, b)
    with fails_with(errno.EMSGSIZE):
        left.call(send_zeros, right.name, MIB + 1)
    ping_pong(left, right)


def send_zeros(sock, to, length):
    sock.send(to, bytes(length))


@test()
def short_buffer(a, b):
    left, right = connect(a, b)
    data = pattern(1, 40000)
    for room in 0, 1, 4 * KIB - 1, 4 * KIB, 4 * KIB + 1, 16 * KIB + 1, len(data) - 1:
        for flags, length in (0, room), (socket.MSG_TRUNC, len(data)):
            left.send(right.name, data)
            check_equal(right.receive_into([room], flags), (length, data[:room], True), f"a read into {room} bytes")
    ping_pong(left, right)


@test()
def scattered_buffer(a, b):
    left, right = connect(a, b)
    data = pattern(2, 50000)
    left.send(right.name, data)
    _, found, cut = right.receive_into([1, 0, 4094, 2, 7, 20000, 4096, 30000])
    check_bytes(found, data, "the message")
    check(not cut, "MSG_TRUNC was set")


@test()
def peek(a, b):
    left, right = connect(a, b)
    for length in 0, 64, 30000:
        data = pattern(length, length)
        left.send(right.name, data)
        for room in 10, 40000, 40000:
            check_bytes(right.receive_into([room], socket.MSG_PEEK)[1], data[:room], "what was peeked")
        right.expect(data)
    ping_pong(left, right)


@test()
def bad_buffer(a, b):
    """A read that faults keeps the message."""
    left, right = connect(a, b)
    for length in 64, 30000:
        left.send(right.name, pattern(3, length))
        with fails_with(errno.EFAULT):
            right.receive_at(8, length)
        right.expect(pattern(3, length))


def read_share(sock, length):
    numbers = []
    while (data := sock.sock.recv(length + 1)) != END:
        numbers.append(int.from_bytes(data[:4], "little"))
        check_bytes(data, numbered(1, numbers[-1], length), f"message {numbers[-1]}")
    return numbers


def send_numbered(sock, to, count, length):
    for number in range(count):
        sock.send(to, numbered(1, number, length))


@test()
def competing_readers(a, b):
    """Several readers may copy one message at once; one of them gets it."""
    left, right = connect(a, b)
    count, length = rounds(150), 20000
    readers = [right.start(read_share, length) for _ in range(3)]
    left.call(send_numbered, right.name, count, length)
    for _ in readers:
        left.send(right.name, END)
    shares = [reader.result() for reader in readers]
    check(all(share == sorted(share) for share in shares), "a reader saw messages out of order")
    check_equal(sorted(sum(shares, [])), list(range(count)), "the messages read")


@test()
def ping(a, b):
    sock = a.socket()
    for _ in range(3):
        sock.send((b.address, 0))
        sock.expect(b"", (b.address, 0))


@test()
def unbound_port(a, b):
    left, right = connect(a, b)
    before = b.count("recv_drop_no_sock")
    left.send((b.address, 9), pattern(4, 30000))
    ping_pong(left, right)
    wait_for(lambda: b.count("recv_drop_no_sock") == before + 1, "the message to be counted")

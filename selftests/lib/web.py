# SPDX-License-Identifier: GPL-2.0
"""A site for nginx, and a client that knows which way each answer came."""
import re
from typing import NamedTuple

from . import system
from .checks import check, check_equal, wait_for
from .host import Host
from .pattern import check_bytes
from .programs import scratch
from .remote import Remote
from .stream import stream_bytes
from .uapi import KIB, MIB

# The large file is more than the buffers on its way can hold.
SMALL, LARGE = 64 * KIB, 12 * MIB
NGINX = """
daemon off; pid {home}/pid; worker_processes 2; events {{}}
http {{
    access_log off; sendfile on; add_header X-Worker $pid;
    client_body_temp_path {home}/t; proxy_temp_path {home}/t; fastcgi_temp_path {home}/t;
    uwsgi_temp_path {home}/t; scgi_temp_path {home}/t;
    server {{ listen {listen}; root {home}; {more} }}
}}
"""


def configure(host: Host, home: str, listen: str, more: str = "") -> None:
    system.write(f"{home}/nginx.conf", NGINX.format(home=home, listen=listen, more=more))


def make_site(host: Host, listen: str, more: str = "", sizes: tuple[int, ...] = (SMALL, LARGE)) -> str:
    """Each file is named after its size."""
    home = scratch(host)
    for size in sizes:
        with open(f"{home}/{size}", "wb") as file:
            file.write(stream_bytes(0, 0, size))
    configure(host, home, listen, more)
    return home


def nginx(home: str) -> list[object]:
    return ["nginx", "-e", "stderr", "-c", f"{home}/nginx.conf"]


class Listener(NamedTuple):
    backlog: int
    pids: set[int]


def listeners(host: Host, port: int) -> list[Listener]:
    return [Listener(int(line.split()[2]), set(map(int, re.findall(r"pid=(\d+)", line))))
            for line in host.run(f"ss -Hltnp sport = :{port}").splitlines()]


def await_handover(host: Host, port: int, old: set[int]) -> None:
    def is_done() -> bool:
        owners = set().union(*(listener.pids for listener in listeners(host, port)))
        return bool(owners) and not owners & old
    wait_for(is_done, "the old workers to close their listeners")


class Client(Remote):
    """One connection, which is kept alive."""

    def __init__(self, host: Host, address: str, port: int) -> None:
        self.sock = host.tcp_stream(SO_RCVBUF=128 * KIB).connect_to((address, port))
        self.reader = self.sock.makefile("rb")
        self.worker = 0

    def ask(self, size: int) -> None:
        self.sock.sendall(f"GET /{size} HTTP/1.1\r\nHost: test\r\n\r\n".encode())
        check_equal(self.reader.readline(), b"HTTP/1.1 200 OK\r\n", "the status")
        headers = dict(line.lower().split(b": ", 1) for line in iter(self.reader.readline, b"\r\n"))
        self.worker = int(headers[b"x-worker"])

    def read(self, size: int) -> None:
        check_bytes(self.reader.read(size), bytes(stream_bytes(0, 0, size)), "the file")

    def get_by_rdma(self) -> int:
        """Fetches the small file until all of it has come by RDMA. Returns the pid of the worker."""
        def get() -> bool:
            before = self.sock.status().received
            self.ask(SMALL)
            self.read(SMALL)
            return self.sock.status().received - before >= SMALL
        wait_for(get, "a file to come by RDMA")
        return self.worker

    def begin_large(self) -> None:
        self.ask(LARGE)

    def finish_large(self) -> int:
        """Returns how much more has come by RDMA. The server may close, and the tail then comes by TCP."""
        before = self.sock.status().received
        self.read(LARGE)
        moved = self.sock.status().received - before
        check(moved >= LARGE // 4, f"only {moved} more bytes came by RDMA")
        return moved

    def close(self) -> None:
        self.reader.close()
        self.sock.close()

# SPDX-License-Identifier: GPL-2.0
"""The process in each guest that does what a test asks.

It forks for every connection, so each test gets fresh processes without paying for Python's start-up, and
whatever a test leaves open is closed when they end.
"""
import os
import signal
import socket
import time

from .checks import PATIENCE
from .remote import Client, Server

PORT = 7468
# The other guest may still be booting.
BOOT_SECONDS = 10 * PATIENCE


def serve(listener):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    while True:
        stream, _ = listener.accept()
        if os.fork() == 0:
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.setpgid(0, 0)
                listener.close()
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                Server(stream).serve()
            finally:
                os._exit(0)
        stream.close()


def serve_other_guest():
    serve(socket.create_server((os.environ["CONTROL_LOCAL_ADDR"], PORT)))


def start_here():
    """Starts this guest's agent and returns its address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if os.fork() == 0:
            serve(listener)
        return listener.getsockname()


def other_guest():
    return os.environ["CONTROL_PEER_ADDR"], PORT


def create(address, kind, *args):
    """Makes kind(*args) in a new process of the agent at address, and returns a proxy for it."""
    end = time.monotonic() + BOOT_SECONDS
    while True:
        try:
            stream = socket.create_connection(address, timeout=PATIENCE)
            break
        except OSError:
            if time.monotonic() > end:
                raise
            time.sleep(0.2)
    stream.settimeout(None)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Client(stream).invoke(construct, "__call__", kind, *args)


def construct(kind, *args):
    return kind(*args)

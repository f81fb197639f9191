# SPDX-License-Identifier: GPL-2.0
"""Joins the user's terminal to a guest's shell."""

import os
import select
import shutil
import socket
import termios
import tty
from collections.abc import Callable

END_OF_INPUT = b"\x04"
POLL_S = 0.2


def environment(role: str) -> dict[str, str]:
    size = shutil.get_terminal_size()
    return {"TERM": os.environ.get("TERM", "dumb"), "LINES": str(size.lines), "COLUMNS": str(size.columns),
            "PS1": rf"guest {role}:\w# "}


def attach(server: socket.socket, alive: Callable[[], bool]) -> None:
    saved = termios.tcgetattr(0) if os.isatty(0) else None
    shell, _ = server.accept()
    sources = [0, shell.fileno()]
    try:
        if saved:
            tty.setraw(0)
        while True:
            readable = select.select(sources, [], [], POLL_S)[0]
            if shell.fileno() in readable:
                if not (output := shell.recv(1 << 16)):
                    return
                os.write(1, output)
            elif not alive():
                return
            elif 0 in readable:
                if typed := os.read(0, 1024):
                    shell.sendall(typed)
                else:
                    sources.remove(0)
            elif 0 not in sources:
                # Said once, it could go to a program that the shell is running.
                shell.sendall(END_OF_INPUT)
    except ConnectionError:
        return
    finally:
        shell.close()
        if saved:
            termios.tcsetattr(0, termios.TCSADRAIN, saved)

# SPDX-License-Identifier: GPL-2.0
"""Commands that run beside a test, under sdp-run or not."""
import contextlib
import hashlib
import os
import random
import re
import subprocess
import tempfile
from collections.abc import Iterator

from . import system
from .checks import PATIENCE, check, wait_for
from .host import Host
from .remote import Remote

# What tcp_echo's client sends and receives by RDMA before it says "rdma".
ECHO_BYTES = 64 << 10
MAY_MOVE = "may move to SDP"
NOBODY = "setpriv", "--reuid", 65534, "--regid", 65534, "--clear-groups"


def scratch(host: Host) -> str:
    home = tempfile.mkdtemp()
    # Some programs are not root.
    os.chmod(home, 0o777)
    host.run_afterwards(f"rm -r {home}")
    return home


def random_file(host: Host, size: int) -> str:
    path = f"{scratch(host)}/file"
    with open(path, "wb") as file:
        file.write(random.Random(path).randbytes(size))
    return path


def digest(host: Host, path: str) -> tuple[int, str]:
    with open(path, "rb") as file:
        return os.path.getsize(path), hashlib.file_digest(file, "md5").hexdigest()


class Program(Remote):
    """A running command. With `options`, even none, it is under sdp-run, which `wrapper` runs."""

    def __init__(self, host: Host, command: list[object], options: list[object] | None = None,
                 wrapper: tuple[object, ...] = (), stdin: object = subprocess.DEVNULL) -> None:
        home = scratch(host)
        self.log_path, self.output_path = f"{home}/log", f"{home}/output"
        if options is not None:
            command = ["sdp-run", "--log", self.log_path, *options, *command]
        self.command = [str(word) for word in (*wrapper, *command)]
        with open(self.output_path, "wb") as output:
            self.process = subprocess.Popen(self.command, stdin=stdin, stdout=output, stderr=output)

    def pid(self) -> int:
        return self.process.pid

    def output(self) -> str:
        return system.read(self.output_path)

    def log(self) -> list[str]:
        text = system.read(self.log_path) if os.path.exists(self.log_path) else ""
        return re.findall(r"^sdp-run\[\d+\]: (.*)$", text, re.MULTILINE)

    def verdicts(self, call: str) -> list[str]:
        """The lines of the log for one call, after their addresses."""
        return re.findall(rf"^{call} \S+ (?:(?:from|with) \S+ )?(.*)$", "\n".join(self.log()), re.MULTILINE)

    def listens(self, port: int) -> bool:
        check(self.process.poll() is None, f"{self.command} has ended: {self.output()}")
        return bool(re.search(rf":{port:04X} 0+:0000 0A", system.read("/proc/net/tcp") + system.read("/proc/net/tcp6")))

    def finish(self, expected: int = 0, seconds: int = 3 * PATIENCE) -> str:
        try:
            status = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = f"nothing in {seconds} s"
        check(status == expected, f"{self.command} exited with {status}: {self.output()[-2000:]} {self.log()[-20:]}")
        return self.output()

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait(PATIENCE)


@contextlib.contextmanager
def serving(host: Host, port: int, command: list[object], options: list[object] | None = None,
            wrapper: tuple[object, ...] = ()) -> Iterator[Program]:
    server = host.call(Program, command, options, wrapper)
    try:
        wait_for(lambda: server.listens(port), f"{command[0]} to listen")
        yield server
    except Exception as error:
        error.add_note(f"{command[0]} said: {server.output()[-1000:]}")
        raise
    finally:
        server.stop()


def echo_server(b: Host, port: int, way: str = "libc", build: str = "") -> list[object]:
    """`build` is nothing, `_static` or `_go`."""
    return [system.built_file(f"tcp_echo{build}"), "server", way, b.address, port]


def echo_client(a: Host, b: Host, port: int, way: str = "libc", build: str = "") -> list[object]:
    return [system.built_file(f"tcp_echo{build}"), "client", way, a.address, b.address, port]


def check_outcome(a: Host, expected: str, command: list[object], options: list[object] | None,
                  wrapper: tuple[object, ...] = ()) -> Program:
    """Runs tcp_echo's client, and holds both its last word and the module's counters to `expected`."""
    def counts() -> list[int]:
        return [a.sdp_count("tx_bytes"), a.sdp_count("rx_bytes")]

    before = counts()
    client = a.call(Program, command, options, wrapper)
    output = client.finish()
    check(output.split()[-1] == expected, f"{command} with {options} said {output!r}, not {expected}: {client.log()}")
    moved = [now - then for now, then in zip(counts(), before)]
    check(min(moved) >= ECHO_BYTES if expected == "rdma" else not any(moved), f"{moved} bytes by RDMA for {command}")
    return client

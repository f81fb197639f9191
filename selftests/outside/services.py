# SPDX-License-Identifier: GPL-2.0
"""HAProxy, PostgreSQL, OpenSSH and a Go program do their work under sdp-run, with their bytes on RDMA."""
import contextlib
import errno
import glob
import random
from collections.abc import Iterator

from lib import system, web
from lib.checks import check, check_equal, during, fails_with, figures, wait_for
from lib.host import Host
from lib.moving import move_at_once
from lib.programs import NOBODY, Program, digest, random_file, scratch, serving
from lib.registry import test
from lib.sdp import DEBUGFS
from lib.uapi import MIB

PORT = 4400
SIZE = 8 * MIB
MOST = SIZE * 3 // 4
# For a shell. Without it, how much goes by RDMA would depend on the machine's speed.
AWAIT_MOVE = f"until grep -q way=rdma {DEBUGFS}/tcp; do sleep 0.1; done"
HAPROXY = """
global
    maxconn 100
defaults
    mode http
    option splice-response
    timeout connect 1m
    timeout client 5m
    timeout server 5m
listen web
    bind {address}:{port}
    http-response set-header X-Worker %pid
    server nginx {address}:{backend}
"""


@contextlib.contextmanager
def by_rdma(receiver: Host, what: str, least: int) -> Iterator[None]:
    before = receiver.sdp_count("rx_bytes")
    with during(what):
        yield
        moved = receiver.sdp_count("rx_bytes") - before
        figures(**{f"{what}_rdma_bytes": moved})
        check(moved >= least, f"only {moved} bytes came by RDMA")


@test(needs=["sdp"], seconds=300)
def haproxy(a: Host, b: Host) -> None:
    def visit() -> web.Client:
        return a.call(web.Client, b.address, PORT)

    def backend_has_moved() -> bool:
        client.get_by_rdma()
        return any(line["remote"].endswith(f":{PORT + 1}") and int(line["received"]) >= web.SMALL
                   for line in b.sdp_sockets("tcp"))

    move_at_once(a, b)
    site = b.call(web.make_site, f"{b.address}:{PORT + 1}")
    config = f"{site}/haproxy.cfg"
    b.write(config, HAPROXY.format(address=b.address, port=PORT, backend=PORT + 1))
    with serving(b, PORT + 1, web.nginx(site), []), serving(b, PORT, ["haproxy", "-W", "-db", "-f", config], []) as it:
        client = visit()
        worker = client.get_by_rdma()
        wait_for(backend_has_moved, "the connection to nginx to move")

        with by_rdma(a, "pause", 2 * web.SMALL):
            b.run(f"kill -TTOU {worker}")
            wait_for(lambda: not it.listens(PORT), "the pause")
            with fails_with(errno.ECONNREFUSED):
                visit()
            client.get_by_rdma()
            b.run(f"kill -TTIN {worker}")
            wait_for(lambda: it.listens(PORT), "the end of the pause")
            check_equal(visit().get_by_rdma(), worker, "the worker")

        with by_rdma(a, "reload", web.LARGE // 4):
            wait_for(lambda: "Loading success" in it.output(), "the master to take signals")
            client.begin_large()
            b.run(f"kill -USR2 {it.pid()}")
            web.await_handover(b, PORT, {worker})
            check(visit().get_by_rdma() != worker, "the old worker still accepts")
            client.finish_large()


def make_cluster(host: Host) -> str:
    """Copies the one that Debian's package has made, since initdb takes a minute under emulation."""
    home = f"{scratch(host)}/cluster"
    (made,) = glob.glob("/var/lib/postgresql/*/main")
    system.run(["cp", "-r", made, home])
    system.write(f"{home}/pg_hba.conf", "host all all all trust")
    system.write(f"{home}/postgresql.conf", f"listen_addresses = '{host.address}'\nport = {PORT}\nfsync = off\n"
                 "unix_socket_directories = ''\nshared_buffers = 32MB\ndynamic_shared_memory_type = sysv")
    system.run(f"chown -R 65534:65534 {home}")
    system.run(f"chmod 700 {home}")
    return home


def make_rows(host: Host) -> str:
    path = f"{scratch(host)}/rows"
    system.write(path, "\n".join(f"{row}\t{random.randbytes(512).hex()}" for row in range(SIZE // 1024)))
    return path


@test(needs=["sdp"], seconds=600)
def postgresql(a: Host, b: Host) -> None:
    def psql(*commands: str) -> None:
        script = [f"--command={command}" for command in (f"\\! {AWAIT_MOVE}", *commands)]
        a.call(Program, [f"{programs}/psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", *script, server], []).finish()

    move_at_once(a, b)
    (programs,) = glob.glob("/usr/lib/postgresql/*/bin")
    server = f"postgresql://postgres@{b.address}:{PORT}/postgres"
    rows = a.call(make_rows)
    with serving(b, PORT, [f"{programs}/postgres", "-D", b.call(make_cluster)], [], NOBODY) as postgres:
        wait_for(lambda: "ready to accept connections" in postgres.output(), "the database")
        with by_rdma(b, "copy_in", MOST):
            psql("create table rows (id int primary key, value text)", f"\\copy rows from {rows}")
        with by_rdma(a, "copy_out", MOST):
            psql(f"\\copy (select * from rows order by id) to {rows}.back")
        check_equal(a.call(digest, f"{rows}.back"), a.call(digest, rows), "the rows")

        a.write(f"{rows}.sql", f"\\set id random(0, {SIZE // 1024 - 1})\nselect value from rows where id = :id;")
        with by_rdma(a, "queries", 500 * 1024):
            command = [f"{programs}/pgbench", "--no-vacuum", "--client=4", "--transactions=250", "--rate=500",
                       f"--file={rows}.sql", server]
            output = a.call(Program, command, []).finish()
            check("processed: 1000/1000" in output, output)


def make_key(host: Host) -> str:
    path = f"{scratch(host)}/key"
    system.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path])
    return path


@test(needs=["sdp"], seconds=300)
def rsync_over_ssh(a: Host, b: Host) -> None:
    def rsync(source: str, target: str) -> None:
        ssh = (f"ssh -F none -p {PORT} -i {key} -o BatchMode=yes -o StrictHostKeyChecking=no "
               f"-o UserKnownHostsFile={key}.hosts")
        a.call(Program, ["rsync", "--rsh", ssh, "--rsync-path", f"{AWAIT_MOVE}; rsync", source, target], []).finish()

    move_at_once(a, b)
    key, host_key, file = a.call(make_key), b.call(make_key), a.call(random_file, SIZE)
    b.write(f"{host_key}.allowed", a.read(f"{key}.pub"))
    b.write(f"{host_key}.config", f"ListenAddress {b.address}:{PORT}\nHostKey {host_key}\nPidFile none\n"
            f"AuthorizedKeysFile {host_key}.allowed\nStrictModes no")
    b.run("mkdir -p /run/sshd")
    remote = f"root@{b.address}:{b.call(scratch)}/file"
    with serving(b, PORT, ["/usr/sbin/sshd", "-D", "-e", "-f", f"{host_key}.config"], []):
        with by_rdma(b, "push", MOST):
            rsync(file, remote)
        with by_rdma(a, "pull", MOST):
            rsync(remote, f"{file}.back")
    check_equal(a.call(digest, f"{file}.back"), a.call(digest, file), "the file")


@test(needs=["sdp"], seconds=300)
def static_go(a: Host, b: Host) -> None:
    """Neither end has any privilege."""
    move_at_once(a, b)
    program, file = system.built_file("go_echo"), a.call(random_file, 2 * SIZE)
    check("INTERP" not in a.run(f"readelf --program-headers {program}"), "it is not static")
    with serving(b, PORT, [program, "server", f":{PORT}"], [], NOBODY), by_rdma(a, "echo", SIZE):
        wrapper = "sh", "-c", f'{AWAIT_MOVE} | "$@"', "-", *NOBODY
        a.call(Program, [program, "client", f"{b.address}:{PORT}", file, f"{file}.back"], [], wrapper).finish()
    check_equal(a.call(digest, f"{file}.back"), a.call(digest, file), "the echo")

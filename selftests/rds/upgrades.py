# SPDX-License-Identifier: GPL-2.0
"""`rdsctl switch`, and a rolling upgrade from the C module."""
import errno
import os
import tempfile
from pathlib import Path

from lib import module, system, undo, upgrade
from lib.checks import check_equal, fails_with
from lib.registry import test
from lib.traffic import connect, ping_pong
from lib.upgrade import loaded_kind, program_restarted, refused, switch

LAB = ["lab", "rxe", "plain drivers", "stock kernel"]
MODPROBE_CONF = "/etc/modprobe.d/selftest.conf"
BUILD = "/sys/module/rds_rdma/version"


def configure_modprobe(_host, line):
    undo.later(os.unlink, MODPROBE_CONF)
    system.write(MODPROBE_CONF, line)


def has_c_choice(_host):
    return os.path.exists(upgrade.C_CHOICE)


@test(ours="a", needs=LAB)
def there_and_back(a):
    a.call(upgrade.restore_afterwards)
    left, right = connect(a, a)
    refused(a, "c", "sockets are open (2)", f"[{a.pid}]")
    check_equal(a.call(has_c_choice), False, "a choice after a refusal")
    ping_pong(left, right)
    left.close()
    right.close()

    switch(a, "c", "--dry-run")
    check_equal((a.call(loaded_kind), a.call(has_c_choice)), ("rust", False), "the state after a dry run")
    check_equal(switch(a, "c")["previous"]["module"], "rust", "the previous module")
    check_equal(a.call(loaded_kind), "c", "the module")
    # As at the next boot.
    a.unload()
    a.load(rds_ib_retry_count=3)
    check_equal((a.call(loaded_kind), a.read(f"{module.PARAMETERS}/rds_ib_retry_count")), ("c", "3"), "what is loaded")

    # From here the host's connections and devices cannot be seen.
    status, said = a.attempt("unshare --net rdsctl switch rust")
    check_equal((status, "initial network namespace" in said), (1, True), said)
    check_equal(switch(a, "rust", "--next-boot")["reloads"], False, "reloads")
    check_equal((a.call(loaded_kind), a.call(has_c_choice)), ("c", False), "the state before the next boot")
    switch(a, "rust")
    check_equal(a.call(loaded_kind), "rust", "the module")
    connect(a, a)


@test(ours="a", needs=LAB)
def failed_load_goes_back(a):
    a.call(upgrade.restore_afterwards)
    a.unload()
    a.load(poll_mode="workqueue")
    a.write(f"{module.SYSCTLS}/max_send_wr", 77)
    a.call(configure_modprobe, "options rds_rdma rds_ib_retry_count=many")
    refused(a, "c", "cannot load the C module", "previous module is loaded again")
    found = a.read(f"{module.PARAMETERS}/poll_mode"), a.read(f"{module.SYSCTLS}/max_send_wr"), a.call(has_c_choice)
    check_equal(found, ("workqueue", "77", False), "the settings")
    connect(a, a)


def install_edited(host, old, new):
    """Installs copies of our modules, in which one text is replaced by another of the same length."""
    directory = tempfile.mkdtemp()
    host.run_afterwards(f"rm -r {directory}")
    for name in "rdma_ulp", "rds_rdma", "sdp":
        original = Path(os.environ["MODULE_DIR"], f"{name}.ko").read_bytes()
        Path(directory, f"{name}.ko").write_bytes(original.replace(old.encode(), new.encode()))
    upgrade.install(host, directory)


@test(ours="a", needs=LAB)
def to_another_build(a):
    a.call(upgrade.restore_afterwards)
    build, release = a.read(BUILD), os.uname().release
    check_equal(switch(a, "rust")["reloads"], False, "reloads")
    a.sdp_load()
    a.call(install_edited, f"vermagic={release}", f"vermagic=9{release[1:]}")
    refused(a, "rust", f"was built for kernel 9{release[1:]}")

    a.call(install_edited, f"version={build}", f"version=9{build[1:]}")
    refused(a, "rust", "sdp holds rdma_ulp of another build")
    check_equal(a.read(BUILD), build, "the build after a refusal")
    a.sdp_unload()
    switch(a, "rust")
    check_equal({a.read(BUILD), a.read("/sys/module/rdma_ulp/version")}, {f"9{build[1:]}"}, "the builds")

    # The files of the loaded build are gone, and the next one does not load.
    upgrade.install(a, os.environ["MODULE_DIR"])
    a.call(configure_modprobe, "install rdma_ulp /bin/false")
    refused(a, "rust", "cannot load the Rust module", "now served by the C module")
    check_equal((a.call(loaded_kind), a.call(has_c_choice)), ("c", False), "the last resort")
    a.run(f"rm {MODPROBE_CONF}")
    check_equal(switch(a, "rust")["build"], build, "the build")


def install_ours(host):
    """In a guest with the C module, from the tree of the other guest."""
    upgrade.mount(host, f"/lab/run/rust{upgrade.TREE}", upgrade.TREE)


@test(ours="a only", needs=[*LAB, "two guests"])
def rolling_from_c(a, b):
    """Host by host, and then b goes back."""
    for host in a, b:
        host.call(upgrade.restore_afterwards)
    refused(b, "rust", "not installed for kernel")
    install_ours(b)
    switch(a, "c")
    for host, peer in (a, b), (b, a):
        with program_restarted(host, peer):
            refused(host, "rust", "the C module has connections", host.device)
            host.delete_device()
            check_equal(switch(host, "rust")["previous"]["module"], "c", "the previous module")
            host.add_device()
        check_equal(host.call(loaded_kind), "rust", "the module")
    with program_restarted(b, a):
        switch(b, "c")
    check_equal(b.call(loaded_kind), "c", "the module")


def leak_a_reference(host):
    sock = host.socket()
    with fails_with(errno.EADDRINUSE):
        host.socket(port=sock.name[1])
    sock.close()


@test(ours="a only", needs=[*LAB, "two guests"])
def leaked_reference(a, b):
    """It comes last, as nothing can unload b's module afterwards."""
    install_ours(b)
    b.call(leak_a_reference)
    refused(b, "rust", "leaks a reference", "--next-boot")

# SPDX-License-Identifier: GPL-2.0
"""A rolling upgrade from the last release, whose modules are in $RELEASE_MODULES."""
import os

from lib import stream_traffic, uapi, upgrade
from lib.checks import check, check_equal, during
from lib.operations import Target
from lib.registry import test
from lib.upgrade import program_restarted, refused, switch


def check_rdma_and_sdp(a, b):
    for first, second in (a, b), (b, a):
        target = Target(first, second, 64 * uapi.KIB)
        target.register()
        target.round_trip(64 * uapi.KIB, 1)
        target.user.close()
        target.owner.close()
        stream_traffic.exchange(first, second)


def change_to(host, directory):
    """Returns the build that is loaded in the end."""
    upgrade.install(host, directory)
    refused(host, "rust", "sdp holds rdma_ulp of another build")
    host.sdp_unload()
    switched = switch(host, "rust")
    check(switched["reloads"], "the module was not replaced")
    host.sdp_load()
    return switched["build"]


@test(ours="ab", needs=["two guests", "sdp"])
def rolling_upgrade(a, b):
    build = a.read("/sys/module/rds_rdma/version")
    for host in a, b:
        host.call(upgrade.restore_afterwards)
        check(change_to(host, os.environ["RELEASE_MODULES"]) != build, "the release is this build")
    check_rdma_and_sdp(a, b)
    for host, peer in (a, b), (b, a):
        with during(f"the upgrade of {host.role}"):
            with program_restarted(host, peer):
                check_equal(change_to(host, os.environ["MODULE_DIR"]), build, "the build")
            check_rdma_and_sdp(a, b)

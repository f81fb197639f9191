# SPDX-License-Identifier: GPL-2.0
"""kmemleak's verdict on all that ran earlier in the boot. Name this group last."""
import os

from harness import kernel_log, leaks
from harness.checks import check
from harness.registry import test
from harness.traffic import connect, exchange


def scan(host):
    host.unload()
    return kernel_log.complaints([(7, line) for line in leaks.unreferenced_memory().splitlines()], host.module)


@test(ours="ab", needs=["kmemleak"])
def none_found(a, b):
    ends = connect(a, b)
    exchange(*ends)
    for sock in ends:
        sock.close()
    kernels = (a, b) if "ROLE" in os.environ else (a,)
    reports = sum((job.result() for job in [host.start(scan) for host in kernels]), [])
    check(not reports, f"{len(reports)} leaks, among them:\n" + "\n".join(reports[:3]))

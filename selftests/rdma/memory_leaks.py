# SPDX-License-Identifier: GPL-2.0
"""kmemleak's verdict on all that ran earlier in the boot. The runner puts it last."""
from lib import kernel_log, leaks
from lib.checks import check
from lib.host import one_for_each_kernel
from lib.registry import test
from lib.traffic import connect, exchange


def scan(host):
    host.unload()
    return kernel_log.complaints([(7, line) for line in leaks.unreferenced_memory().splitlines()], host.module)


@test(ours="ab", needs=["kmemleak"])
def none_found(a, b):
    ends = connect(a, b)
    exchange(*ends)
    for sock in ends:
        sock.close()
    reports = sum((job.result() for job in [host.start(scan) for host in one_for_each_kernel(a, b)]), [])
    check(not reports, f"{len(reports)} leaks, among them:\n" + "\n".join(reports[:3]))

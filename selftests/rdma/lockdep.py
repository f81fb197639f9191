# SPDX-License-Identifier: GPL-2.0
"""Whether lockdep has judged all that ran earlier in the boot. The runner puts it last."""
import re

from lib.checks import check
from lib.host import one_for_each_kernel
from lib.registry import test


@test(ours="ab", needs=["lockdep"])
def stayed_on(a, b):
    """It turns itself off at its first report, even one that is excused."""
    for host in one_for_each_kernel(a, b):
        check(re.search(r"debug_locks:\s+1", host.read("/proc/lockdep_stats")),
              f"lockdep is off on {host.role}, so the tests after its report did not check lock order")

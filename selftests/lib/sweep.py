# SPDX-License-Identifier: GPL-2.0
"""Failing each fallible step of a workload in turn."""
import itertools

from .checks import check, during, figures

MOST_STEPS = 240


def sweep(host, kind, workload, amount=1):
    """Runs workload(step) with the step'th failing or slow, for every step until the workload has no more of them."""
    before = host.injected()
    for step in itertools.count(1):
        check(step < MOST_STEPS, f"the workload has more than {MOST_STEPS} {kind} steps")
        with during(f"{kind} step {step}"):
            host.inject(f"{kind} {step} {amount}")
            workload(step)
            if host.disarm():
                break
    injected = host.injected() - before
    check(injected > 0, f"no {kind} step was failed")
    figures(faults_injected=injected, reconnects=host.reconnects())

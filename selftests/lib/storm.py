# SPDX-License-Identifier: GPL-2.0
"""Dropping connections again and again."""
import random

from .remote import Job


def reset_at_random(host, seed, shortest, longest):
    """A job that resets all of the host's connections at random intervals, until stopped."""
    job, rng = Job.current(), random.Random(seed)
    while not job.stopping.wait(rng.uniform(shortest, longest)):
        host.reset()
        job.progress += 1
    return job.progress

# SPDX-License-Identifier: GPL-2.0
"""What a test has changed on a host, kept in a file so that it is put back even if the test is killed.

kselftest's defer would keep it in the memory of the agent's process, which is killed at the end of every test.
"""
import contextlib
import os
import pickle

PATH = "/tmp/rds-selftests.undo"


def later(function, *args):
    with open(PATH, "ab") as file:
        pickle.dump((function, args), file)


def everything():
    if not os.path.exists(PATH):
        return
    steps = []
    with open(PATH, "rb") as file:
        while file.peek(1):
            steps.append(pickle.load(file))
    os.unlink(PATH)
    for function, args in reversed(steps):
        # A sysctl goes with its module.
        with contextlib.suppress(FileNotFoundError):
            function(*args)

# SPDX-License-Identifier: GPL-2.0
"""Child processes that share a test's descriptors."""
import os
import signal


def in_child(work):
    """Returns the pid of a child that exits with 0 if the work returns, and 1 if it raises."""
    if (pid := os.fork()) == 0:
        status = 1
        try:
            work()
            status = 0
        finally:
            os._exit(status)
    return pid


def succeeds(pid: int) -> bool:
    return os.waitpid(pid, 0)[1] == 0


def hand_over(sock, work, *args):
    """Leaves a child, which calls work(sock, *args), with the only descriptor. Returns its pid."""
    pid = in_child(lambda: work(sock, *args))
    sock.close()
    return pid


def kill(pid):
    """Returns whether it was still running."""
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


def kill_on(_host: object, pid: int) -> bool:
    """For Host.call, since only its parent can wait for a child."""
    return kill(pid)

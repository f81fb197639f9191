# SPDX-License-Identifier: GPL-2.0
"""Looks after one kernel between tests: loads the module before each, and afterwards checks what is left."""
import contextlib
import os
import signal

from . import info, kernel_log, leaks, module, network, sdp, system, undo
from .checks import check_equal, wait_for
from .host import interface_of
from .ksft import KsftFailEx
from .remote import Remote

# A test that provokes hundreds of faults must stay below this too.
MOST_LOG_LINES = 250


class Guest(Remote):
    constants = ("module",)

    def __init__(self, roles):
        self.interfaces = [interface_of(role) for role in roles]
        self.log = kernel_log.KernelLog()
        system.mount_once("debugfs", "/sys/kernel/debug")
        if not module.loaded():
            module.load({})
        self.module = module.kind()
        self.baseline = None

    def use_link(self, link):
        self.unload()
        for interface in self.interfaces:
            if network.link_of(interface.device) != link:
                network.delete_device(interface.device)
                network.add_device(interface.device, link, interface.netdev)
        self.baseline = leaks.census()

    def unload(self):
        if sdp.loaded():
            sdp.evict()
        # The C module can crash when it is unloaded, so it stays.
        if self.module == "rust" and module.loaded():
            module.unload()

    def prepare(self, parameters, with_sdp=False):
        if self.module == "rust":
            self.unload()
            module.load(parameters)
        elif not module.loaded():
            module.load({})
        check_equal(module.kind(), self.module, "the loaded module")
        if with_sdp:
            module.load({name: parameters[name] for name in sdp.SHARED_PARAMETERS if name in parameters}, "sdp")

    def used_sdp(self):
        return sdp.loaded() and any(sdp.counters().values())

    def state(self):
        """What helps to explain a failure."""
        return "\n".join([self.state_of_rds(), *sdp.state()]).strip()

    def state_of_rds(self):
        if not module.loaded():
            return "rds_rdma is not loaded"
        counted = " ".join(f"{name}={value}" for name, value in info.counters().items() if value)
        if module.kind() == "rust":
            return "\n".join([*system.read(f"{module.DEBUGFS}/connections").splitlines()[:8], counted])
        return "\n".join([*map(str, info.connections()[:8]), counted])

    def end_process(self, pid):
        """Kills a test's process, which leads a group, and waits until its sockets are closed."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        wait_for(lambda: not os.path.exists(f"/proc/{pid}"), "the test's process to end")

    def clean_up(self):
        undo.everything()
        if self.module == "rust":
            self.unload()
            try:
                wait_for(lambda: not leaks.since(self.baseline), "what the module held to be released", 10)
            except KsftFailEx:
                leaked = leaks.since(self.baseline)
                self.baseline = leaks.census()
                raise KsftFailEx(f"left after unloading: {leaked}") from None

    def check_log(self):
        """The new lines of the log, and what is wrong with them."""
        records = self.log.take()
        complaints = kernel_log.complaints(records, self.module)
        if self.module == "rust" and kernel_log.lines_outside_reports(records) > MOST_LOG_LINES:
            complaints.append(f"{len(records)} lines were logged")
        return [line for _, line in records], complaints

    def leave(self):
        """Leaves the module loaded, as it was found, and ends the agent."""
        try:
            if not module.loaded():
                module.load({})
        finally:
            os.kill(os.getppid(), signal.SIGTERM)

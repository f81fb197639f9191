# SPDX-License-Identifier: GPL-2.0
"""The one or two guests of a boot, driven from guest a."""
import contextlib
import os
import signal

from . import agent, relay, rescues
from .checks import PATIENCE, check
from .guest import Guest
from .host import Host
from .ksft import KsftFailEx, KsftSkipEx, defer, ksft_pr


@contextlib.contextmanager
def deadline(seconds):
    def expire(*_):
        raise KsftFailEx(f"the deadline of {seconds} s has passed")
    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


class Testbed:
    """With one guest, hosts a and b share a kernel."""

    current = None

    def __init__(self):
        Testbed.current = self
        here = agent.start_here()
        self.two_guests = "ROLE" in os.environ
        self.agents = {"a": here, "b": agent.other_guest() if self.two_guests else here}
        self.guests = {roles[0]: agent.create(self.agents[roles[0]], Guest, roles)
                       for roles in (("a", "b") if self.two_guests else ("ab",))}
        self.kinds = {role: self.guests.get(role, self.guests["a"]).module for role in "ab"}
        self.link = None
        self.hosts = {}
        # Set when a kernel can no longer be trusted to run a test.
        self.broken = False
        self.failed = False

    def on_every_kernel(self, method, *args):
        jobs = [guest.start(method, *args) for guest in self.guests.values()]
        for job in jobs:
            job.result(3 * PATIENCE)

    def reboot_b(self):
        """Cuts b's power, and returns the host that boots in its place."""
        for proxy in self.hosts["b"], self.guests["b"]:
            proxy.channel.close()
        relay.reboot_b()
        self.guests["b"] = agent.create(self.agents["b"], Guest, "b")
        self.guests["b"].use_link(self.link)
        self.guests["b"].prepare({})
        self.hosts["b"] = agent.create(self.agents["b"], Host, "b", self.guests["b"].module)
        return self.hosts["b"]

    def run(self, test, link, roles, parameters):
        """Runs a test with these guests as its hosts. Call it inside ksft_run, which then runs the deferred checks."""
        self.failed = False
        defer(self.check_logs)
        defer(self.clean_up, "relay" in test.needs)
        if link != self.link:
            self.on_every_kernel(Guest.use_link, link)
            self.link = link
        try:
            with deadline(test.seconds):
                self.on_every_kernel(Guest.prepare, parameters | test.parameters, "sdp" in test.needs)
                for role in roles[:test.hosts]:
                    self.hosts[role] = agent.create(self.agents[role], Host, role, self.kinds[role])
                test.function(*self.hosts.values())
                if "sdp" in test.needs:
                    check(any(guest.used_sdp() for guest in self.guests.values()), "the test never used SDP")
                if "relay" not in test.needs:
                    self.on_every_kernel(rescues.check_none)
        except KsftSkipEx:
            raise
        except Exception as error:
            self.failed = True
            # The lab quotes only the first lines of a failure, and a traceback has the cause last.
            ksft_pr(f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ()), sep="\n")
            raise

    def clean_up(self, used_relay):
        """Ends the test's processes, unloads the modules, and fails if anything has leaked."""
        # An exception on the way leaves this set.
        self.broken = True
        with deadline(5 * PATIENCE):
            if self.failed:
                for role, guest in self.guests.items():
                    ksft_pr(guest.state(), line_pfx=f"{role}:")
            if used_relay:
                relay.heal()
            while self.hosts:
                role, host = self.hosts.popitem()
                self.guests.get(role, self.guests["a"]).end_process(host.pid)
                host.channel.close()
            jobs = {role: guest.start(Guest.clean_up) for role, guest in self.guests.items()}
            problems = []
            for role, job in jobs.items():
                try:
                    job.result(3 * PATIENCE)
                except KsftFailEx as error:
                    problems.append(f"{role}: {error}")
            self.broken = any(job.running() for job in jobs.values())
        self.fail_if(problems)

    def check_logs(self):
        with deadline(PATIENCE):
            logs = {role: guest.check_log() for role, guest in self.guests.items()}
        try:
            self.fail_if([f"{role}'s kernel: {text}" for role, (_, found) in logs.items() for text in found[:3]])
        finally:
            for role, (lines, _) in logs.items():
                if lines and (self.failed or self.broken):
                    ksft_pr(*lines[-12:], sep="\n", line_pfx=f"{role}'s log:")

    def fail_if(self, problems):
        if problems:
            self.failed = True
            ksft_pr(*problems, sep="\n")
            raise KsftFailEx(problems[0].splitlines()[0])

    def close(self):
        for guest in self.guests.values():
            with contextlib.suppress(Exception), deadline(PATIENCE):
                guest.leave()

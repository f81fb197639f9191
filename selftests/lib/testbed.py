# SPDX-License-Identifier: GPL-2.0
"""The one or two guests of a boot, driven from guest a."""
import contextlib
import os
import signal
import traceback

from . import agent, relay, rescues
from .checks import PATIENCE, Failure, check, note
from .guest import Guest
from .host import Host

UNINFORMATIVE = "testbed.py", "remote.py", "registry.py", "checks.py", "contextlib.py"


@contextlib.contextmanager
def deadline(seconds):
    def expire(*_):
        raise Failure(f"the deadline of {seconds} s has passed")
    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def describe(error):
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)
              if os.path.basename(frame.filename) not in UNINFORMATIVE]
    places = [f"at {os.path.basename(frame.filename)}:{frame.lineno}: {frame.line}" for frame in frames]
    return "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ()), *places])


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

    def on_every_kernel(self, method, *args):
        jobs = [guest.start(method, *args) for guest in self.guests.values()]
        for job in jobs:
            job.result(3 * PATIENCE)

    def use_link(self, link):
        self.on_every_kernel(Guest.use_link, link)
        self.link = link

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

    def run(self, test, roles, parameters):
        """Runs a test with these guests as its hosts. Prints what went wrong, and returns whether nothing did."""
        problems = []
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
        except Exception as error:
            problems.append(describe(error))
        try:
            with deadline(5 * PATIENCE):
                self.clear_up(problems, "relay" in test.needs)
        except Exception as error:
            problems.append(describe(error))
            self.broken = True
        for problem in problems:
            note(problem)
        return not problems

    def clear_up(self, problems, used_relay):
        if problems:
            problems += [f"{role}: {line}" for role, guest in self.guests.items()
                         for line in guest.state().splitlines()]
        if used_relay:
            relay.heal()
        try:
            while self.hosts:
                role, host = self.hosts.popitem()
                self.guests.get(role, self.guests["a"]).end_process(host.pid)
                host.channel.close()
            for role, job in [(role, guest.start(Guest.clean_up)) for role, guest in self.guests.items()]:
                try:
                    job.result(3 * PATIENCE)
                except Failure as error:
                    problems.append(f"{role}: {error}")
                    self.broken |= job.running()
        finally:
            logs = {role: guest.check_log() for role, guest in self.guests.items()}
            for role, (_, complaints) in logs.items():
                problems += [f"{role}'s kernel: {complaint}" for complaint in complaints[:3]]
            if problems:
                problems += [f"{role}'s log: {line}" for role, (lines, _) in logs.items() for line in lines[-12:]]

    def close(self):
        for guest in self.guests.values():
            with contextlib.suppress(Exception), deadline(PATIENCE):
                guest.leave()

# SPDX-License-Identifier: GPL-2.0
"""The one or two guests of a boot, driven from guest a."""
import contextlib
import os
import signal
import traceback

from . import agent, relay, rescues
from .checks import PATIENCE, Failure, check, note
from .host import Host
from .keeper import Keeper

UNINFORMATIVE = "rig.py", "remote.py", "registry.py", "checks.py", "contextlib.py"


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


class Rig:
    """There is a keeper for each kernel: with one guest, hosts a and b share theirs."""

    current = None

    def __init__(self):
        Rig.current = self
        here = agent.start_here()
        self.two_guests = "ROLE" in os.environ
        self.agents = {"a": here, "b": agent.other_guest() if self.two_guests else here}
        self.keepers = {roles[0]: agent.create(self.agents[roles[0]], Keeper, roles)
                        for roles in (("a", "b") if self.two_guests else ("ab",))}
        self.kinds = {role: self.keepers.get(role, self.keepers["a"]).module for role in "ab"}
        self.link = None
        self.hosts = {}
        # Set when a kernel can no longer be trusted to run a test.
        self.broken = False

    def on_every_kernel(self, method, *args):
        jobs = [keeper.start(method, *args) for keeper in self.keepers.values()]
        for job in jobs:
            job.result(3 * PATIENCE)

    def use_link(self, link):
        self.on_every_kernel(Keeper.use_link, link)
        self.link = link

    def reboot_b(self):
        """Cuts b's power, and returns the host that boots in its place."""
        for proxy in self.hosts["b"], self.keepers["b"]:
            proxy.channel.close()
        relay.reboot_b()
        self.keepers["b"] = agent.create(self.agents["b"], Keeper, "b")
        self.keepers["b"].use_link(self.link)
        self.keepers["b"].prepare({})
        self.hosts["b"] = agent.create(self.agents["b"], Host, "b", self.keepers["b"].module)
        return self.hosts["b"]

    def run(self, test, roles, parameters):
        """Runs a test with these guests as its hosts. Prints what went wrong, and returns whether nothing did."""
        problems = []
        try:
            with deadline(test.seconds):
                self.on_every_kernel(Keeper.prepare, parameters | test.parameters, "sdp" in test.needs)
                for role in roles[:test.hosts]:
                    self.hosts[role] = agent.create(self.agents[role], Host, role, self.kinds[role])
                test.function(*self.hosts.values())
                if "sdp" in test.needs:
                    check(any(keeper.used_sdp() for keeper in self.keepers.values()), "the test never used SDP")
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
            problems += [f"{role}: {line}" for role, keeper in self.keepers.items()
                         for line in keeper.state().splitlines()]
        if used_relay:
            relay.heal()
        try:
            while self.hosts:
                role, host = self.hosts.popitem()
                self.keepers.get(role, self.keepers["a"]).end_process(host.pid)
                host.channel.close()
            for role, job in [(role, keeper.start(Keeper.tidy)) for role, keeper in self.keepers.items()]:
                try:
                    job.result(3 * PATIENCE)
                except Failure as error:
                    problems.append(f"{role}: {error}")
                    self.broken |= job.running()
        finally:
            logs = {role: keeper.judge_log() for role, keeper in self.keepers.items()}
            for role, (_, complaints) in logs.items():
                problems += [f"{role}'s kernel: {complaint}" for complaint in complaints[:3]]
            if problems:
                problems += [f"{role}'s log: {line}" for role, (lines, _) in logs.items() for line in lines[-12:]]

    def close(self):
        for keeper in self.keepers.values():
            with contextlib.suppress(Exception), deadline(PATIENCE):
                keeper.leave()

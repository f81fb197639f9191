# SPDX-License-Identifier: GPL-2.0
"""The parts of the lab that need no guest."""

import contextlib
import io
import socket
import time
import unittest
import unittest.mock
import xml.etree.ElementTree

from lab import archive, cache, console, ktap, testing, toolchain
from lab.bench import benchmark, chart, rows, samples, tables
from lab.bench.results import Entry
from lab.ktap import Result, Verdict
from lab.relay import LENGTH, Faults, Relay
from lab.report import LabError
from lab.suites import Script, status_problems
from lib import kernel_log
from support import PROJECT, MakeCase

CYCLE = "[ 1.0] WARNING: possible circular locking dependency detected\n[ 1.1]  rds_ib_laddr_check+0x1/0x2\n"


class Console(unittest.TestCase):
    def test_every_kind_of_report_is_found(self):
        for title in ["WARNING: net/rds/send.c:1 at f+0x1/0x2, CPU#0: a/1", "BUG: KASAN: slab-use-after-free in f",
                      "Oops: general protection fault", "Kernel panic - not syncing: x", "kernel BUG at a.c:1!",
                      "INFO: task rmmod:5 blocked for more than 120 seconds.", "rust_kernel: panicked at a.rs:1:1:",
                      "rcu: INFO: rcu_sched self-detected stall on CPU", "unreferenced object 0x10 (size 64):",
                      "watchdog: BUG: soft lockup - CPU#0 stuck", "BUG kmalloc-8 (Not tainted): Poison overwritten"]:
            self.assertEqual([it.title for it in console.reports(f"[   1.5] fine\n[   2.5] {title}\n")], [title])

    def test_a_summary_names_where_it_happened(self):
        lines = ["BUG: unable to handle page fault", "RIP: 0010:f.cold+0x1/0x2 [m]", "Call Trace:", " ? guess+0x1/0x2",
                 " g+0x1/0x2", "RIP: 0033:0x7f19fa800157"]
        (report,) = console.reports("".join(f"[   2.5] {line}\n" for line in lines))
        self.assertEqual(report.summary(), "BUG: unable to handle page fault, in f.cold < g")

    def test_ordinary_lines_are_no_report(self):
        self.assertEqual(console.reports("[ 1.0] RDS/IB: connected\n[ 1.1] DEBUG: on\n"), [])

    def test_an_excuse_covers_only_its_own_report_and_module(self):
        excuses = console.parse_excuses([{"match": ["circular", "rds_ib_laddr_check"], "reason": "x", "module": "c"}])

        def left(log, module):
            return len(console.unexcused(console.reports(log), excuses, module))
        self.assertEqual(left(CYCLE, "c"), 0)
        self.assertEqual(left(CYCLE, "rust"), 1)
        self.assertEqual(left(CYCLE.replace("laddr_check", "xmit"), "c"), 1)
        self.assertEqual(left(CYCLE + "[ 2.0] BUG: another\n", "c"), 1)
        self.assertEqual(left(CYCLE.splitlines()[0] + "\n" + CYCLE, "c"), 1)

    def test_a_stale_frame_of_siw_excuses_no_other_caller(self):
        excuses = console.parse_excuses(toolchain.root().load_yaml(PROJECT / "selftests/excused.yaml"))

        def left(caller):
            lines = ["WARNING: inconsistent lock state", " lock(clock-AF_INET);", "_raw_read_lock+0x37/0x50",
                     "? siw_cm_llp_data_ready+0x30/0xf0 [siw]", caller]
            log = "".join(f"[ 1.0]  {line}\n" for line in lines)
            return len(console.unexcused(console.reports(log), excuses, "rust"))
        self.assertEqual(left("siw_cm_llp_data_ready+0x30/0xf0 [siw]"), 0)
        self.assertEqual(left("wake+0x1/0x2 [sdp]"), 1)

    def test_an_excuse_needs_a_reason_and_a_signature(self):
        for entry in {"match": ["x"]}, {"reason": "x"}, {"reason": "x", "match": "x"}, {"reason": "x", "match": ["("]}:
            self.assertRaises(LabError, console.parse_excuses, [entry])


class GuestLog(unittest.TestCase):
    def test_a_long_report_is_no_flood_and_hides_none(self):
        def count(*lines):
            return kernel_log.lines_outside_reports([(4, line) for line in lines])
        report, flood = ["WARNING: x", *["detail"] * 400, " </TASK>"], ["noise"] * 300
        self.assertEqual(count("before", *report, "after"), 2)
        self.assertEqual(count(*report, *flood, " </TASK>"), 301)
        self.assertEqual(count("WARNING: with no stack trace", *flood), 301)


class Listed:
    def __init__(self, name, *tests):
        self.name = name
        self.tests = self.tests_or_skips = lambda: tests


class Counting(unittest.TestCase):
    def test_ktap_results_are_read(self):
        results, problems = ktap.parse("1..3\nok 1 a\n  not ok 1 inner\n# ok 9\nnot ok 2 b\nok 3 c # SKIP no atomics\n")
        self.assertEqual(problems, [])
        self.assertEqual(testing.summary(results), "1 passed, 1 failed, 1 skipped")
        self.assertEqual(testing.summary(results[:1]), "1 passed, 0 failed")

    def test_a_failure_is_explained_by_its_own_lines(self):
        log = "1..3\n# of a\nok 1 a\n# why\n# where\nnot ok 2 b # 3 s\n# of c\nok 3 c\n"
        self.assertEqual(ktap.diagnostics(log, ktap.parse(log)[0][1]), ["# why", "# where"])
        self.assertEqual(ktap.diagnostics(log, Result("the run as a whole", Verdict.FAILED)), [])

    def test_incomplete_ktap_is_a_failure(self):
        for text in ["", "ok 1 a\n", "1..2\nok 1 a\n", "1..0\n", "1..1\nok 1 a\nok 2 b\n", "1..1\nok 1\nBail out!\n"]:
            self.assertTrue(ktap.parse(text)[1], text)

    def test_an_unexplained_exit_status_is_a_failure(self):
        self.assertTrue(status_problems(1, [Result("a", Verdict.PASSED)]))
        self.assertFalse(status_problems(1, [Result("a", Verdict.FAILED)]))

    def test_a_suite_is_left_out_only_when_named(self):
        rxe, debug = suites = [Listed("rxe", "a.x"), Listed("debug", "a.x")]
        self.assertEqual(testing.choose(suites, [], []), {rxe: [], debug: []})
        self.assertEqual(testing.choose(suites, [], [], ["debug"]), {rxe: []})
        for without in ["nothing"], ["*"]:
            self.assertRaises(LabError, testing.choose, suites, [], [], without)

    def test_a_named_test_runs_once_unless_boots_are_named(self):
        rxe, siw = suites = [Listed("rxe", "a.x", "a.y"), Listed("siw", "a.x", "b.x")]
        self.assertEqual(testing.choose(suites, [], ["*.x"]), {rxe: ["a.x"], siw: ["b.x"]})
        self.assertEqual(testing.choose(suites, ["*"], ["a.x"]), {rxe: ["a.x"], siw: ["a.x"]})
        self.assertEqual(testing.choose(suites, ["siw"], []), {siw: []})
        self.assertRaises(LabError, testing.choose, suites, [], ["a.x", "nothing"])
        self.assertRaises(LabError, testing.choose, suites, ["nothing"], [])


class Plan(unittest.TestCase):
    def test_the_debug_boots_leave_out_no_test(self):
        """One that cannot run there is then reported as skipped, with its reason."""
        boots = {suite.name: suite for suite in testing.every_suite()}
        covered = {name for boot in boots if boot.startswith("debug-") for name in boots[boot].tests_or_skips()}
        self.assertEqual(covered, set(boots["rxe"].tests_or_skips()))


class Suites(MakeCase):
    def test_a_log_is_written_as_its_suite_runs(self):
        folder = self.directory(dir=PROJECT / "build")
        (folder / "run.py").write_text(f"""import time
print("1..1\\n# begun", flush=True)
end = time.monotonic() + 30
while not (seen := "begun" in open({str(folder / "lab-x.log")!r}).read()) and time.monotonic() < end:
    time.sleep(0.01)
print("ok 1 seen" if seen else "not ok 1 seen")""")
        with unittest.mock.patch.object(testing, "LOGS", folder), contextlib.redirect_stdout(io.StringIO()):
            self.assertEqual(testing.execute(Script(folder / "test_x.py"), []), [Result("seen", Verdict.PASSED)])


class Archive(unittest.TestCase):
    @staticmethod
    def release(point):
        abi, version = f"7.3.{point}+deb13", f"7.3.{point}-1~bpo13+1"
        names = [f"linux-{part}-{abi}-amd64" for part in ("binary", "binary-unsigned", "base", "modules", "headers")]
        names += [f"linux-binary-{abi}-cloud-amd64", f"linux-headers-{abi}-common", f"linux-kbuild-{abi}"]
        return {(name, version) for name in [*names, archive.SOURCE]}

    def test_the_newest_point_release_with_an_image_is_taken(self):
        offered = self.release(8) | self.release(10) | {(archive.SOURCE, "7.3.11-1~bpo13+1")}
        version = archive.source_version(offered, archive.SOURCE)
        self.assertEqual(version, "7.3.10-1~bpo13+1")
        self.assertEqual(archive.stock_packages(offered, version)[0], "7.3.10+deb13-amd64")

    def test_an_archive_that_has_moved_on_gets_a_remedy(self):
        with self.assertRaisesRegex(LabError, "no longer offers linux-source-7.3: pass KERNEL_SRC="):
            archive.source_version({("linux-source-7.4", "7.4.1-1~bpo13+1")}, archive.SOURCE)


class Cache(MakeCase):
    def test_an_interrupted_entry_is_made_again(self):
        def interrupted(path):
            (path / "half").touch()
            raise KeyboardInterrupt
        entry = self.directory() / "entry"
        self.assertRaises(KeyboardInterrupt, cache.ensure, entry, interrupted)
        cache.ensure(entry, lambda path: (path / "whole").touch())
        cache.ensure(entry, interrupted)
        self.assertEqual({path.name for path in entry.iterdir()}, {"whole", cache.WHOLE})


class Wire(MakeCase):
    def carry(self, orders, seed=1):
        """Returns which of 200 frames cross, and when the last did."""
        directory = self.directory()
        relay = Relay(directory, directory, seed)
        self.addCleanup(relay.close)
        a, b = (self.enterContext(socket.socket(socket.AF_UNIX)) for _ in "ab")
        for end, name in ((b, "relay-b"), (a, "relay-a")):
            end.settimeout(30)
            end.connect(str(directory / name))

        def forwarded_of(frames):
            end = time.monotonic() + 30
            while True:
                relay.poll()
                forwarded, dropped = (int(it.split("=")[1]) for it in (directory / "relay.stats").read_text().split())
                if forwarded + dropped == frames:
                    return forwarded
                self.assertLess(time.monotonic(), end)
                time.sleep(0.01)

        # Frames for b are dropped until the relay has taken b's connection.
        b.sendall(LENGTH.pack(0))
        greetings = forwarded_of(1)
        (directory / "relay").write_text(orders)
        relay.poll()
        self.assertEqual((directory / "relay.applied").read_text(), orders)
        started = time.monotonic()
        a.sendall(b"".join(LENGTH.pack(1) + bytes([number]) for number in range(200)))
        crossed = forwarded_of(201) - greetings
        with b.makefile("rb") as frames:
            return list(frames.read(5 * crossed)[4::5]), time.monotonic() - started

    def test_relay_loss_follows_the_seed(self):
        crossed = self.carry("loss=50")[0]
        self.assertTrue(70 < len(crossed) < 130, len(crossed))
        self.assertEqual(self.carry("loss=50")[0], crossed)
        self.assertNotEqual(self.carry("loss=50", seed=2)[0], crossed)

    def test_relay_delay_keeps_order_and_outage_drops_all(self):
        crossed, seconds = self.carry("delay_ms=300")
        self.assertEqual(crossed, list(range(200)))
        self.assertGreaterEqual(seconds, 0.3)
        self.assertEqual(self.carry("outage=1")[0], [])

    def test_relay_refuses_bad_orders(self):
        for orders in ["loss=101", "loss=-1", "loss=nan", "loss", "speed=1"]:
            self.assertRaises(LabError, Faults.parse, orders)


def run_of(host):
    return {"host": host, "transport": host / 2, "device": 9000, "ns_per_message": host + 9000}


KALLSYMS = (
    "10 T copy\n18 d data\n20 t xmit\t[rds_rdma]\n30 t rds_sendmsg\t[rds]\n"
    "40 t post\t[rdma_rxe]\n50 T net_rx_action\n"
)


def sample_of(task, *addresses):
    return samples.Sample(task, tuple(map(samples.Symbols(KALLSYMS).at, addresses)))


class Benchmark(unittest.TestCase):
    def test_the_ratio_is_c_over_rust_and_a_miss_shows(self):
        entry = Entry(rows.MAIN[0], {"c": [run_of(3000)], "rust": [run_of(2500)]})
        self.assertRegex(tables.render([entry]), r"stream-64 +\| +3,000 \| +2,500 \| +1.20 \| missed 1.35 \| +1,500 ")
        drawn = xml.etree.ElementTree.fromstring(chart.render([entry]))
        self.assertIn("83% of the C module", "".join(drawn.itertext()))

    def test_a_failed_run_gives_no_figure(self):
        entry = Entry(rows.MAIN[0], {"c": [run_of(3000)], "rust": []})
        self.assertRegex(tables.render([entry]), r"3,000 \| failed \| +- ")

    def test_the_worst_burst_is_held_to_its_median(self):
        runs = {module: [{"latency": {"median_us": median, "worst_us": worst}}]
                for module, median, worst in [("c", 40, 42), ("rust", 30, 105)]}
        entry = Entry(rows.select(["burst-1x64"], "ROWS")[0], runs)
        self.assertRegex(tables.render([entry]), r"burst-1x64 +\| +40 \| +42 \| +30 \| +105 \| +3.50 \| missed 3")

    def test_sdp_is_held_to_the_cheapest_rival_that_uses_rdma(self):
        costs = {"sdp": 330, "rsockets": 400, "smc": 300, "tcp": 10}
        entries = [Entry(rows.socket_row(family, "stream-64"), {"reference": [run_of(cost)]})
                   for family, cost in costs.items()]
        self.assertRegex(tables.render(entries), r"stream-64 +\| +330 \| +400 \| +300 \| +10 \| +1.10 \| missed 1.0")
        self.assertRegex(tables.render(entries[:1]), r"330 \| +- \| +- \| +- \| +- \| +1.0")

    def test_tcp_under_sdp_run_is_held_to_tcp_or_to_sdp(self):
        costs = {("unmoved", "connect"): 114, ("tcp", "connect"): 100, ("unmoved", "stream-64"): 208,
                 ("tcp", "stream-64"): 200, ("moved", "stream-64"): 312, ("sdp", "stream-64"): 300}
        text = tables.render([Entry(rows.socket_row(*row), {"reference": [run_of(1) | {"ns_per_message": cost}]})
                              for row, cost in costs.items()])
        self.assertRegex(text, r"unmoved/connect +\| +114 \| +TCP \| +100 \| +1.140 \| +1.15")
        self.assertRegex(text, r"unmoved/stream-64 +\| +208 \| +TCP \| +200 \| +1.040 \| missed 1.03")
        self.assertRegex(text, r" moved/stream-64 +\| +312 \| +SDP \| +300 \| +1.040 \| +1.05")

    def test_each_module_and_stage_has_its_own_boot(self):
        chosen = rows.select(["stream-64", "no-extensions/stream-64", "siw/stream-64"], "ROWS")
        wanted = [source for row in chosen for source in benchmark.sources(row, ["c", "rust"], {}).values()]
        self.assertEqual([(module, [row.name for row in members]) for module, members in benchmark.boots(wanted)],
                         [("c", ["stream-64"]), ("rust", ["stream-64"]), ("rust", ["no-extensions/stream-64"]),
                          ("rust", ["siw/stream-64"])])

    def test_rows_that_share_a_measurement_of_the_c_module_leave_it_whole(self):
        chosen = rows.select(["stream-64", "no-extensions/stream-64"], "ROWS")
        self.assertEqual([benchmark.sources(row, ["c"], {})["c"].row for row in chosen], [chosen[0]] * 2)

    def test_the_frame_nearest_the_leaf_decides_whose_a_sample_is(self):
        for task, chain, owner, for_tcp in [
                ("rdsctl", (0x1f, 0x25, 0x31), "transport", "transport"),
                ("rdsctl", (0x10, 0x41, 0x25), "device", "device"),
                ("kworker/0:1", (0x10, 0x31, 0x25, 0x41), "core", "core"),
                ("rdsctl", (0x10, 0x55), "device", "core"),
                ("rdsctl", (0x5,), "core", "core"),
                ("kworker/0:1", (0x10,), "device", "core"),
                ("swapper", (0x10,), "nobody", "nobody")]:
            found = [sample_of(task, *chain).owner(is_tcp)[0] for is_tcp in (False, True)]
            self.assertEqual(found, [owner, for_tcp], (task, chain))

    def test_only_the_measured_part_of_a_run_is_sampled(self):
        script = "rdsctl 9.5: \n\t10\n\nkworker/0:1 x 10.5: \n\t10\n\t41\n\nrdsctl 10.7: \n\nrdsctl 11.5: \n\t25\n\n"
        self.assertEqual(samples.parse(script, samples.Symbols(KALLSYMS), 10, 1),
                         [sample_of("kworker/0:1 x", 0x10, 0x41), sample_of("rdsctl", 0x5)])

    def test_deep_chains_give_up_the_samples_that_they_repeat(self):
        taken = [sample_of("rdsctl", 0x25), sample_of("rdsctl", *[0x41] * 9)]
        for sampled_cost, host in (600, 300), (800, 350):
            found = samples.shares(samples.weigh(taken, 600, sampled_cost), False)
            self.assertEqual({whose: round(cost) for whose, cost in found.items()},
                             {"host": host, "transport": host, "device": 600 - host})

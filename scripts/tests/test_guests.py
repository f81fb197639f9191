# SPDX-License-Identifier: GPL-2.0
"""What `make run` promises."""

from support import MakeCase

# virtme-ng's own shell must not see this either.
AWKWARD = """$HOME $$ $(shell false) ${X} `date` 'one' "two" \\n \\
\t# no comment; 50% é"""


class Run(MakeCase):
    def test_command_output_and_status_pass_unchanged(self):
        share = self.directory(prefix="with space,")
        (share / "in").write_text("from the host\n")
        command = f"""cat <<'END'\n{AWKWARD}\nEND
            cp "$SHARE/in" "$SHARE/out"; ls Makefile; test -f "$KSRC/net/rds/rds.h" && echo aside >/dev/stderr
            sleep 1000 &
            seq 20000; exit 7"""
        done = self.make("run", succeeds=False, CMD=command, SHARE=share, MODULE="c")
        self.assertRegex(done.stderr, r"aside\nmake.* Error 7\n$")
        self.assertEqual(done.stdout, f"{AWKWARD}\nMakefile\n" + "".join(f"{n}\n" for n in range(1, 20001)))
        self.assertEqual((share / "out").read_text(), "from the host\n")

    def test_the_default_guest_is_debians(self):
        command = """set -e
            uname -v; modinfo -F signer rds_rdma; cat /sys/fs/cgroup/cgroup.controllers
            nft add table inet lab; nft list tables; perf version; setpriv --reuid=65534 id -u"""
        done = self.make("run", CMD=command, MODULE="c", KERNEL_SRC="")
        self.assertRegex(done.stdout, r"Debian 7\.3.*\n.+\n.*memory.*\ntable inet lab\nperf version.*\n65534\n$")

    def test_the_other_processors_start_after_the_pci_devices(self):
        command = "nproc; dmesg | grep -oE 'Booting Node 0 Processor 1|Run /init|Registered RDS/inf'"
        printed = self.make("run", CMD=command, MODULE="c", CPUS=3).stdout
        self.assertRegex(printed, r"^3\nRun /init\nBooting Node 0 Processor 1\nRegistered RDS/inf\n$")

    def test_the_build_is_named(self):
        command = "rdsctl --version; modinfo -F version rdma_ulp rds_rdma sdp; rdsctl status | grep ^build"
        self.assertRegex(self.make("run", CMD=command).stdout, r"^rdsctl (\S+)\n(\1\+\w{12})\n\2\n\2\nbuild: \2\n$")

    def test_modules_of_two_builds_do_not_load_together(self):
        self.make("modules", BUILD="test")
        done = self.make("run", CMD="! insmod build/modules/$KERNEL-test/sdp.ko 2>&1 && modprobe sdp")
        self.assertIn("Unknown symbol", done.stdout)

    def test_a_test_that_does_not_fit_is_skipped(self):
        done = self.make("run", CMD="selftests/run.py lockdep unloading.refused_while_in_use")
        self.assertRegex(done.stdout, r"(?s)ok 2 run.lockdep.stayed_on rxe # SKIP needs lockdep\n.*pass:1 .* skip:1 ")

    def test_a_kernel_report_fails_the_run(self):
        done = self.make("run", succeeds=False, CMD="echo '<4>WARNING: made up' >/dev/kmsg", MODULE="c")
        self.assertIn("the kernel of guest a reported: WARNING: made up", done.stderr)

    def test_a_panic_fails_the_run(self):
        done = self.make("run", succeeds=False, CMD="echo c >/proc/sysrq-trigger", MODULE="c")
        self.assertRegex(done.stderr, "console a: .*Kernel panic")

    def test_a_hang_fails_the_run(self):
        done = self.make("run", succeeds=False, CMD="echo begun; sleep 1000", TIMEOUT=3, MODULE="c")
        self.assertIn("TIMEOUT=3", done.stderr)
        self.assertEqual(done.stdout, "begun\n")

    def test_the_shell_has_a_terminal(self):
        done = self.make("shell", typed="test -t 0 && echo $((6 * 7)) $ADDR_A\n", MODULE="c")
        self.assertIn("42 192.0.2.1", done.stdout)

    def test_modprobe_loads_the_choice_with_parameters(self):
        command = """set -e
            if [ $ROLE = a ]; then
                rmmod rds_rdma
                modprobe rds_rdma rds_ib_retry_count=5
                grep -qx 5 /sys/module/rds_rdma/parameters/rds_ib_retry_count
                touch $SHARE/reloaded
            fi
            until [ -e $SHARE/reloaded ]; do sleep 0.2; done
            echo $ROLE $LOADED_MODULE $(rdsctl status | head -1) $(cat /sys/class/net/$NETDEV/mtu)
            rdsctl ping --count 1 --timeout 60 $PEER_ADDR >&2"""
        done = self.make("run", CMD=command, GUESTS=2, MODULE="mixed", MTU=1500)
        self.assertEqual(sorted(done.stdout.splitlines()), ["a rust rds_rdma: rust 1500", "b c rds_rdma: c 1500"])

    def test_relay_and_reboot(self):
        command = """set -e
            order() { echo $1 >$SHARE/relay; until grep -qs $1 $SHARE/relay.applied; do sleep 0.1; done; }
            reaches() { ping -c 1 -W $1 $2 >/dev/null && echo yes || echo no; }
            if [ $ROLE = b ]; then touch $SHARE/boot-$BOOT; exit $((BOOT - 1)); fi
            order outage=1
            echo $(reaches 1 $PEER_ADDR) $(reaches 30 $CONTROL_PEER_ADDR)
            order outage=0
            touch $SHARE/reboot-b
            until [ -e $SHARE/boot-2 ]; do sleep 0.2; done
            echo $(reaches 30 $PEER_ADDR6) $(reaches 30 $CONTROL_PEER_ADDR)"""
        done = self.make("run", succeeds=False, CMD=command, GUESTS=2, RELAY=1, MODULE="c")
        self.assertEqual(done.stdout, "no yes\nyes yes\n")
        self.assertRegex(done.stderr, r"Error 1\n$", "b's second boot sets the status")

# SPDX-License-Identifier: GPL-2.0
"""Bad variables and unfit kernels get one line that says why."""

import os
import subprocess
import tarfile

from support import PROJECT, MakeCase

NEEDED = {"RUST": "y", "MODULES": "y", "MODULE_UNLOAD": "y", "INFINIBAND": "m", "INFINIBAND_ADDR_TRANS": "y",
          "TASKS_RCU": "y"}
FIT = NEEDED | {"RDS": "m", "RDMA_RXE": "m", "PREEMPTION": "y"}
FILES = ("net/rds/rds.h", "rust/libkernel.rmeta", "Module.symvers")


class Refusals(MakeCase):
    def test_bad_variables(self):
        for name, value in [("GUESTS", "3"), ("MODULE", "go"), ("MODULE", "mixed"), ("LINK", "ib"), ("KERNEL", "x"),
                            ("BUILD", "x"), ("MTU", "12"), ("CPUS", "0"), ("TIMEOUT", "soon"), ("TIMEOUT", "-1"),
                            ("ICOUNT", "yes"), ("SHARE", "/no/such"), ("RELAY", "1"), ("APPEND", "'"),
                            ("ADAPTER", "mlx9"), ("DMA", "bounce"), ("DMA", "x"), ("INTERRUPTS", "hard"),
                            ("PORTS", "2"), ("PORTS", "3")]:
            self.assertIn(f"{name}={value} ", self.refusal("run", CMD="true", **{name: value}))
        self.assertIn("CPUS=1", self.refusal("run", CMD="true", ICOUNT=1, CPUS=2))
        self.assertIn("LINK=siw", self.refusal("run", CMD="true", ADAPTER="cxgb4", LINK="rxe"))
        self.assertIn("SLOW_RXE=1", self.refusal("run", CMD="true", ADAPTER="generic", SLOW_RXE=1))
        self.assertIn("CMD=", self.refusal("run"))
        self.assertIn("ROWS=x ", self.refusal("bench", ROWS="x"))
        self.assertIn("CHECKS=x ", self.refusal("matrix", CHECKS="x"))
        self.assertIn("not a whole kernel source tree", self.refusal("graft"))
        self.assertIn("ROW=", self.refusal("profile"))
        self.assertIn("KERNEL_SRC=", self.refusal("modules", KERNEL_SRC=self.directory()))
        self.assertIn("KERNEL=fast", self.refusal("modules", KERNEL="stock", KERNEL_SRC=self.directory()))

    def tree(self, version="7.3.8", without=(), **settings):
        tree = self.directory()
        (tree / "Makefile").write_text("VERSION = {}\nPATCHLEVEL = {}\nSUBLEVEL = {}\n".format(*version.split(".")))
        (tree / ".config").write_text("".join(f"CONFIG_{name}={value}\n"
                                              for name, value in (FIT | settings).items() if name not in without))
        for name in set(FILES) - set(without):
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tree / name).touch()
        return tree

    def lack(self, *arguments, **settings):
        return self.refusal(KDIR=self.tree(*arguments, **settings))

    def compilers(self):
        """Stand-ins, since the host need have none."""
        folder = self.directory()
        for name in "gcc", "rustc", "bindgen":
            (folder / name).write_text("#!/bin/sh\necho rustc 1.85.1\n")
            (folder / name).chmod(0o755)
        return f"{folder}:{os.environ['PATH']}"

    def test_unfit_kernels(self):
        self.assertIn("no such directory", self.refusal(KDIR="/no/such"))
        self.assertIn("no .config", self.refusal(KDIR=self.directory()))
        self.assertIn("Linux 6.1 is not supported", self.lack("6.1.0"))
        self.assertIn("Linux 7.4 is not supported", self.lack("7.4.0"))
        self.assertRegex(self.lack("7.2.9"), "Linux 7.2 is not supported.*: its RDS core")
        self.assertRegex(self.lack("7.5.0"), "Linux 7.5 is not supported.*rds_conn_wait_conns_freed")
        for name in NEEDED:
            self.assertIn(f"lacks CONFIG_{name},", self.lack(without=[name]))
        self.assertIn("no Module.symvers", self.lack(without=["Module.symvers"]))

    def test_the_source_of_another_point_release(self):
        source = self.tree("7.3.4")
        packed = self.directory() / "linux source.tar.xz"
        with tarfile.open(packed, "w:xz") as archive:
            archive.add(source, "linux")
        for without in FILES[:1], FILES[:2]:
            headers = self.tree(without=without)
            for given in source, packed:
                self.assertRegex(self.refusal(KDIR=headers, KERNEL_SRC=given), "is Linux 7.3.8, .* is 7.3.4: give its")
        (headers / "include/generated").mkdir(parents=True)
        (headers / "include/generated/package.h").write_text('#define LINUX_PACKAGE_ID " Debian 7.3.8-1~bpo13+1"\n')
        self.assertIn("apt install linux-source-7.3=7.3.8-1~bpo13+1", self.refusal(KDIR=headers, KERNEL_SRC=source))
        self.assertIn("neither", self.refusal(KDIR=headers, KERNEL_SRC="/no/such"))

    def test_another_rustc(self):
        said = self.refusal(KDIR=self.tree(RUSTC_VERSION_TEXT='"rustc 1.99.1"'), PATH=self.compilers())
        self.assertRegex(said, "built by rustc 1.99.1, .* not by rustc 1.85.1: .*RUSTC=")

    def test_sdp_needs_nothing_of_rds(self):
        def modules(tree):
            done = subprocess.run([PROJECT / "scripts/check-kernel.sh", tree], env={"PATH": self.compilers()},
                                  capture_output=True, text=True, check=True)
            return done.stdout + done.stderr
        self.assertEqual(modules(self.tree()), "rdma_ulp rds_rdma sdp\n")
        self.assertRegex(modules(self.tree(without=["RDS", FILES[0]])), "^rdma_ulp sdp\n.*left out.*CONFIG_RDS")
        self.assertRegex(modules(self.tree(RDS_RDMA="y")), "^rdma_ulp sdp\n.*left out.*built in")
        self.assertRegex(modules(self.tree(without=["RDMA_RXE", "TASKS_RCU"])), "^rdma_ulp sdp\n.*left out.*TASKS_RCU")

    def test_a_core_that_counts_references_to_connections(self):
        done = self.make("toolchain", succeeds=False, CMD="""mkdir /tmp/rds
            cp $KSRC/net/rds/*.h /tmp/rds
            echo 'void rds_conn_wait_conns_freed(struct rds_transport *trans);' >>/tmp/rds/rds.h
            scripts/build-modules.sh /lab/kernel /tmp/out RDS_HEADERS=/tmp/rds""")
        self.assertIn("counts references to connections", done.stderr)

    def test_unsigned_modules_are_not_installed_where_signatures_are_enforced(self):
        tree, built, stage = self.tree(MODULE_SIG="y", MODULE_SIG_FORCE="y"), self.directory(), self.directory()
        (tree / "include/config").mkdir(parents=True)
        (tree / "include/config/kernel.release").write_text("7.3.8\n")
        for name in "rdma_ulp", "rds_rdma", "sdp":
            (built / f"{name}.ko").touch()
        said = self.refusal("--assume-old=host-modules", "install-modules", KDIR=tree, O=built, DESTDIR=stage)
        self.assertIn("MODULE_KEY=", said)
        self.assertEqual(list(stage.iterdir()), [])

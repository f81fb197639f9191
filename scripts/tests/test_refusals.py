# SPDX-License-Identifier: GPL-2.0
"""Bad variables and unfit kernels get one line that says why."""

from support import MakeCase

FIT = {"RUST": "y", "MODULES": "y", "MODULE_UNLOAD": "y", "RDS": "m", "INFINIBAND": "m", "INFINIBAND_ADDR_TRANS": "y"}
FILES = ("net/rds/rds.h", "rust/libkernel.rmeta", "Module.symvers")


class Refusals(MakeCase):
    def test_bad_variables(self):
        for name, value in [("GUESTS", "3"), ("MODULE", "go"), ("MODULE", "mixed"), ("LINK", "ib"), ("KERNEL", "x"),
                            ("BUILD", "x"), ("MTU", "12"), ("CPUS", "0"), ("TIMEOUT", "soon"), ("TIMEOUT", "-1"),
                            ("ICOUNT", "yes"), ("SHARE", "/no/such"), ("RELAY", "1"), ("APPEND", "'")]:
            self.assertIn(f"{name}={value} ", self.refusal("run", CMD="true", **{name: value}))
        self.assertIn("CPUS=1", self.refusal("run", CMD="true", ICOUNT=1, CPUS=2))
        self.assertIn("CMD=", self.refusal("run"))
        self.assertIn("ROWS=x ", self.refusal("bench", ROWS="x"))
        self.assertIn("CHECKS=x ", self.refusal("matrix", CHECKS="x"))
        self.assertIn("not a whole kernel source tree", self.refusal("graft"))
        self.assertIn("ROW=", self.refusal("profile"))
        self.assertIn("KERNEL_SRC=", self.refusal("modules", KERNEL_SRC=self.directory()))

    def lack(self, version="7.3", without=None, **settings):
        tree = self.directory()
        (tree / "Makefile").write_text("VERSION = {}\nPATCHLEVEL = {}\n".format(*version.split(".")))
        (tree / ".config").write_text("".join(f"CONFIG_{name}={value}\n"
                                              for name, value in (FIT | settings).items() if name != without))
        for name in set(FILES) - {without}:
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tree / name).touch()
        return self.refusal(KDIR=tree)

    def test_unfit_kernels(self):
        self.assertIn("no such directory", self.refusal(KDIR="/no/such"))
        self.assertIn("no .config", self.refusal(KDIR=self.directory()))
        self.assertIn("Linux 6.1 is not supported", self.lack(version="6.1"))
        self.assertRegex(self.lack(version="7.2"), "Linux 7.2 is not supported.*: its RDS core")
        self.assertIn("built in", self.lack(RDS_RDMA="y"))
        for name in FIT:
            self.assertIn(f"lacks CONFIG_{name},", self.lack(without=name))
        for name in FILES:
            self.assertIn(name, self.lack(without=name))

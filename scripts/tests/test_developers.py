# SPDX-License-Identifier: GPL-2.0
"""What someone who builds on the RDMA layer is promised."""

import json
import re
from pathlib import Path

from support import PROJECT, MakeCase


class Developers(MakeCase):
    def build_elsewhere(self, files):
        """Builds a module from these files, outside the project. Returns the folder that has it."""
        self.make("modules")
        folder = self.directory(dir=PROJECT / "build")
        for name, text in files.items():
            (folder / name).write_text(text)
        self.make("toolchain", CMD=f"""set -e
            cp -r build/{folder.name} /tmp/elsewhere
            make -s -C /lab/kernel $KERNEL_VARIABLES M=/tmp/elsewhere RDMA_ULP=$PWD/build/modules/$KERNEL-production \
                KRUSTFLAGS=-Dwarnings modules
            cp /tmp/elsewhere/*.ko build/{folder.name}""")
        return folder

    def check_successor(self, files):
        command = "insmod $SHARE/successor.ko address=$ADDR_A; rmmod successor; dmesg"
        done = self.make("run", SHARE=self.build_elsewhere(files), CMD=command)
        self.assertIn("successor: after 41 comes 42", done.stdout)

    def test_the_guides_modules_build_elsewhere_and_run(self):
        guide = (PROJECT / "docs/writing-a-ulp.md").read_text()
        modules, (kbuild,) = (re.findall(rf"```{kind}\n(.*?)```", guide, re.DOTALL) for kind in ("rust", "make"))
        self.assertEqual(len(modules), 2)
        for module in modules:
            self.check_successor({"successor.rs": module, "Kbuild": kbuild})

    def test_the_module_of_the_released_guide_still_does(self):
        self.check_successor({path.stem: path.read_text() for path in (PROJECT / "scripts/tests/released").iterdir()})

    def test_the_blocking_helper(self):
        sources = (PROJECT / "scripts/tests/link").iterdir()
        folder = self.build_elsewhere({path.name: path.read_text() for path in sources})
        for link in "rxe", "siw":
            with self.subTest(link):
                printed = self.make("run", LINK=link, SHARE=folder, CMD=f"""
                    insmod $SHARE/link_test.ko address=$ADDR_A peer=$ADDR_B &&
                        timeout 30 rdma link delete {link}_b && timeout 30 rdma link delete {link}_a &&
                        rmmod link_test && echo let go
                    dmesg""").stdout
                self.assertIn("link_test: all passed", printed)
                self.assertIn("let go", printed)
                self.assertNotRegex(printed, "BUG|Oops|WARNING")
                if link == "rxe":
                    self.assertIn("(WC status 10: remote access error, vendor_err 0x0)", printed)

    def run_with_rogues(self, command, **variables):
        """Builds the modules of `rogue`, and returns what the command prints in a guest that must come to no harm."""
        self.make("modules")
        folder = self.directory(dir=PROJECT / "build")
        self.make("toolchain", CMD=f"""set -e
            built=$PWD/build/modules/$KERNEL-production
            cp -r scripts/tests/rogue /tmp/rogue
            grep -w rdma_ulp $built/Module.symvers >/tmp/rogue/layer.symvers
            make -s -C /lab/kernel $KERNEL_VARIABLES M=/tmp/rogue RDMA_ULP=$built CLIPPY=1 KRUSTFLAGS=-Dwarnings modules
            cp /tmp/rogue/*.ko /tmp/rogue/*.py build/{folder.name}""")
        done = self.make("run", SHARE=folder, CMD=f"{command} 2>&1 && dmesg", **variables)
        self.assertNotRegex(done.stdout, "BUG|Oops|WARNING")
        return done.stdout

    def test_a_rogue_socket_family_cannot_harm_the_kernel(self):
        printed = self.run_with_rogues("modprobe rdma_ulp && python3 $SHARE/use_stream.py", APPEND="init_on_alloc=0")
        self.assertIn("Ran 4 tests", printed)

    def test_a_rogue_rds_transport_cannot_harm_the_kernel(self):
        printed = self.run_with_rogues("rmmod rds_rdma && PYTHONPATH=selftests python3 $SHARE/use_transport.py")
        self.assertIn("Ran 3 tests", printed)

    def test_a_route_query_never_meets_the_removal_of_its_device(self):
        printed = self.run_with_rogues("""insmod $SHARE/rogue_route.ko address=$ADDR_A &
            until dmesg | grep -q 'rogue_route: ready' || ! kill -0 $!; do sleep 0.1; done
            rdma link delete rxe_a; wait; true""")
        self.assertIn("rogue_route: held", printed)

    def test_the_reference_builds(self):
        self.make("doc")
        self.assertIn("wait_event", (PROJECT / "build/doc/rdma_ulp/cm/struct.Endpoint.html").read_text())

    def test_rust_analyzer_knows_every_crate(self):
        self.make("rust-analyzer")
        crates = json.loads((PROJECT / "rust-project.json").read_text())["crates"]
        roots = {Path(crate["root_module"]) for crate in crates}
        self.assertEqual([root for root in roots if not root.exists()], [])
        self.assertLessEqual(set(PROJECT.glob("rust/*/lib.rs")), roots)

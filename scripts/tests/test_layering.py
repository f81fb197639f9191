# SPDX-License-Identifier: GPL-2.0
"""What the production modules must not contain."""

import re

from support import MakeCase

RDS = re.compile(r"(?<![A-Za-z])(rds|RDS|Rds)(?![a-z])")
SDP = re.compile(r"(?<![A-Za-z])(sdp|SDP|Sdp)(?![a-z])")
# Code and relocations are left out, since their bytes spell any three letters by chance.
NAMES_AND_STRINGS = r"""set -e -o pipefail
    module=build/modules/$KERNEL-production/{module}.ko
    nm --demangle=rust --just-symbols $module
    objcopy -j '.rodata*' -j .modinfo -j '.data*' -j __tracepoints_strings --strip-all $module /tmp/data.o
    strings -n 3 /tmp/data.o"""
HASH = re.compile(r"_R\w+")


class Layering(MakeCase):
    def lines(self, module):
        """The module's symbols and strings. A mangled name is dropped, as its hash is random letters."""
        self.make("modules")
        printed = self.make("toolchain", CMD=NAMES_AND_STRINGS.format(module=module)).stdout
        return [line for line in printed.splitlines() if not HASH.search(line)]

    def test_the_layer_names_no_protocol(self):
        layer = self.lines("rdma_ulp")
        self.assertTrue(any("QueuePair" in line for line in layer))
        for protocol, module in (RDS, "rds_rdma"), (SDP, "sdp"):
            self.assertTrue(any(map(protocol.search, self.lines(module))))
            self.assertEqual(list(filter(protocol.search, layer)), [])

    def test_no_module_has_kunit_tests(self):
        for module in "rdma_ulp", "rds_rdma", "sdp":
            self.assertEqual([line for line in self.lines(module) if "kunit" in line.lower()], [])

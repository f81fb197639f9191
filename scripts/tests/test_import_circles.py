# SPDX-License-Identifier: GPL-2.0
"""The linter that forbids circles of imports."""

import subprocess
import tempfile
import unittest
from pathlib import Path

from support import PROJECT

ROOT = "mod a; mod b;"
A_USES_B = "use crate::b::B; pub struct A;"


class ImportCircles(unittest.TestCase):
    def circles(self, **files):
        """`a__x` stands for a/x.rs."""
        with tempfile.TemporaryDirectory() as directory:
            for name, text in files.items():
                path = Path(directory, name.replace("__", "/") + ".rs")
                path.parent.mkdir(exist_ok=True)
                path.write_text(text)
            done = subprocess.run([PROJECT / "scripts/import_circles.py", directory], capture_output=True, text=True)
        found = [line.partition(" among ")[2] for line in done.stdout.splitlines() if " among " in line]
        self.assertEqual((done.returncode, done.stderr), (int(bool(found)), ""))
        return found

    def test_each_way_to_name_a_sibling_closes_a_circle(self):
        for root, b in [("", "use crate::a::A;"), ("", "use super::{a::{self as other}};"), ("", "use crate::a::*;"),
                        ("", "fn f(_: crate::a::A) {}"), ("", "use crate::a::MadeByMacro;"),
                        ("pub use a::A as Other;", "use crate::Other;"), ("pub use a::*;", "use crate::A;"),
                        ("type Alias = Vec<a::A>;", "use crate::Alias;"), ("use a::A;", "use super::*; type T = A::T;"),
                        ("", "const QUOTE: char = '\"'; mod inner { use super::super::a::A; } const S: &str = \"\";")]:
            with self.subTest(b):
                self.assertEqual(self.circles(lib=ROOT + root, a=A_USES_B, b=b), ["a, b"])
                self.assertEqual(self.circles(lib=ROOT + root, a="pub struct A;", b=b), [])

    def test_comments_strings_and_tests_do_not_count(self):
        for b in ["/// [`crate::a::A`]", 'const S: &str = "crate::a::A";', "#[cfg(test)] mod t { use crate::a::A; }",
                  "#[kunit_tests(b)] mod t { use crate::a::A; }", "use other::a::A;", "use super::*; use other::A;"]:
            with self.subTest(b):
                self.assertEqual(self.circles(lib=ROOT + "use a::*;", a=A_USES_B, b=b), [])

    def test_a_parent_and_its_children_are_no_circle(self):
        self.assertEqual(self.circles(lib="mod a;", a="mod x; use x::X; struct A;", a__x="use super::A;"), [])

    def test_children_are_siblings_to_one_another(self):
        found = self.circles(lib="mod a;", a="mod x; mod y; use y::Y;", a__x="use super::Y;", a__y="use super::x::X;")
        self.assertEqual(found, ["a::x, a::y"])

    def test_a_child_stands_for_its_parent(self):
        found = self.circles(lib=ROOT + "mod c;", a="mod x;", a__x="use crate::b::B;", b="use crate::c::C;",
                             c="use crate::a::A;")
        self.assertEqual(found, ["a, b, c"])

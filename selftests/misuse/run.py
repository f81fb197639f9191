#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Checks that misuse of the safe layer does not compile, and prints KTAP.

Each file here is compiled twice. As it stands it is correct, and must compile without a warning. With `--cfg misuse`
it must give exactly the errors that its comments name: `// E0382` for that line, `// ^ E0382` for the one above.

The examples in the layer's documentation are compiled too, each as a crate of its own.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXAMPLE = re.compile(r"^ *//[/!] ```\n(.*?)^ *//[/!] ```$", re.MULTILINE | re.DOTALL)
CASES = {f"misuse.{path.stem}": path for path in sorted(HERE.glob("*.rs"))}
EXAMPLES = {f"example.{path.stem}_{number}": re.sub(r"(?m)^ *//[/!] ?", "", text)
            for path in sorted((HERE.parents[1] / "rust/rdma").rglob("*.rs"))
            for number, text in enumerate(EXAMPLE.findall(path.read_text()), 1)}
MARKER = re.compile(r"// (\^ )?(E\d{4})$")
Errors = set[tuple[int, str]]


def marked(source: Path) -> Errors:
    lines = enumerate(source.read_text().splitlines(), 1)
    return {(number - bool(match[1]), match[2]) for number, line in lines if (match := MARKER.search(line))}


def compile_errors(source: Path, kernel: Path, modules: Path, *flags: str) -> tuple[Errors, str]:
    with tempfile.TemporaryDirectory() as output:
        done = subprocess.run(
            ["rustc", "--edition=2021", "--crate-type=rlib", "--emit=metadata", f"--out-dir={output}",
             f"--target={kernel}/scripts/target.json", "--sysroot=/dev/null", "-Cpanic=abort", "-Zunstable-options",
             "-Zcrate-attr=no_std", "-Funsafe_code", "--error-format=json", f"-L{kernel}/rust", f"-L{modules}",
             "--extern=kernel", "--extern=kernel_ext", "--extern=rdma_ulp", *flags, str(source)],
            env=os.environ | {"RUSTC_BOOTSTRAP": "1"}, capture_output=True, text=True)
    reports = [json.loads(line) for line in done.stderr.splitlines() if line.startswith("{")]
    errors = {(span["line_start"], (report["code"] or {}).get("code", "uncoded"))
              for report in reports if report["level"] == "error" for span in report["spans"] if span["is_primary"]}
    if done.returncode and not errors:
        return {(0, "rustc failed")}, done.stderr
    return errors, "".join(report["rendered"] for report in reports)


def problem(source: Path, kernel: Path, modules: Path) -> str:
    if not (wanted := marked(source)):
        return "it names no error"
    errors, text = compile_errors(source, kernel, modules, "-Dwarnings")
    if errors:
        return f"the correct twin does not compile\n{text}"
    errors, text = compile_errors(source, kernel, modules, "--cfg=misuse")
    return "" if errors == wanted else f"wanted {sorted(wanted)}, got {sorted(errors)}\n{text}"


def example_problem(text: str, kernel: Path, modules: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "example.rs")
        source.write_text(text)
        errors, report = compile_errors(source, kernel, modules, "-Dwarnings")
    return f"it does not compile\n{report}" if errors else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", type=Path, help="a built kernel")
    parser.add_argument("--modules", type=Path, help="where the modules were built for it")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--only", action="append", choices=[*CASES, *EXAMPLES], metavar="NAME")
    arguments = parser.parse_args()
    names = arguments.only or [*CASES, *EXAMPLES]
    if arguments.list:
        print(*names, sep="\n")
        return 0
    if not (arguments.kernel and arguments.modules):
        parser.error("give --kernel and --modules")
    print(f"KTAP version 1\n1..{len(names)}")
    failed = False
    for number, name in enumerate(names, 1):
        built = arguments.kernel, arguments.modules
        text = problem(CASES[name], *built) if name in CASES else example_problem(EXAMPLES[name], *built)
        print("".join(f"# {line}\n" for line in text.splitlines()), end="")
        print(f"{'not ok' if text else 'ok'} {number} {name}", flush=True)
        failed |= bool(text)
    return int(failed)


sys.exit(main())

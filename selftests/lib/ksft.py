# SPDX-License-Identifier: GPL-2.0
"""kselftest's Python library, tools/testing/selftests/net/lib/py of the kernel's source.

In a kernel tree or an installed kselftest it is in the folder beside ours. Elsewhere KSRC names the source.
"""
import importlib
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path

PACKAGE = "kselftest_net"
Case = Callable[[], None]


def find_library() -> Path:
    places = [Path(__file__).resolve().parents[2] / "lib/py"]
    if "KSRC" in os.environ:
        places.append(Path(os.environ["KSRC"], "tools/testing/selftests/net/lib/py"))
    for place in places:
        if (place / "ksft.py").exists():
            return place
    raise SystemExit("kselftest's Python library is missing: set KSRC to a kernel's source")


# The library's __init__.py imports ynl and PyYAML, which no test here uses and the lab's host need not have.
sys.modules[PACKAGE] = types.ModuleType(PACKAGE)
sys.modules[PACKAGE].__path__ = [str(find_library())]
_ksft = importlib.import_module(f"{PACKAGE}.ksft")
_utils = importlib.import_module(f"{PACKAGE}.utils")

KsftCaseFunction = _ksft.KsftCaseFunction
KsftFailEx = _ksft.KsftFailEx
KsftNamedVariant = _ksft.KsftNamedVariant
KsftSkipEx = _ksft.KsftSkipEx
KsftTerminate = _ksft.KsftTerminate
ksft_exit = _ksft.ksft_exit
ksft_pr = _ksft.ksft_pr
ksft_run = _ksft.ksft_run
ksft_variants = _ksft.ksft_variants
cmd = _utils.cmd
defer = _utils.defer


def run_cases(cases: list[tuple[str, Case]]) -> None:
    """Runs (name, function) pairs and prints TAP. The caller has chosen them, so ksft_run gets no options."""
    def named(name: str, function: Case) -> Case:
        def case() -> None:
            function()
        case.__name__ = name
        return case
    del sys.argv[1:]
    ksft_run([named(name, function) for name, function in cases])

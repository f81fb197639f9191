# SPDX-License-Identifier: GPL-2.0
"""The model that a boot has in place of rxe or siw, and what docs/adapters.md says that it can do."""
import os

from .ksft import KsftSkipEx
from .network import DRIVERS
from .uapi import PAGE

NAME = os.environ.get("ADAPTER", "none")
BOUNCES = os.environ.get("DMA") == "bounce"
VENDORS = {"mlx5": "rxe", "bnxt_re": "rxe", "irdma": "rxe", "hns": "rxe", "erdma": "rxe", "cxgb4": "siw"}
REGION_PAGES = {"hns": 0, "cxgb4": 128}


def vendor(link: str) -> str | None:
    """The driver that a device of this link poses as."""
    return NAME if VENDORS.get(NAME) == link else None


def has_atomics(link: str) -> bool:
    return link == "rxe" and vendor(link) not in ("mlx5", "irdma")


def has_rnr_retry(link: str) -> bool:
    return link == "rxe" and vendor(link) != "erdma"


def region_pages(link: str) -> int:
    """The most that one region can have."""
    return REGION_PAGES.get(vendor(link) or "", 256 if link == "siw" else 257)


def parameter(link: str, name: str) -> str:
    return f"/sys/module/{DRIVERS[link]}/parameters/{name}"


def skip_unless_lendable(address: int, length: int) -> None:
    """For a test that needs a larger region than the model has."""
    if NAME in REGION_PAGES and (address % PAGE + length + PAGE - 1) // PAGE > REGION_PAGES[NAME]:
        raise KsftSkipEx(f"{NAME} lends at most {REGION_PAGES[NAME]} pages")


def skip_unless_programs_have_verbs() -> None:
    if NAME in VENDORS:
        raise KsftSkipEx(f"libibverbs would take the model for a real {NAME}")

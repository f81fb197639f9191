# SPDX-License-Identifier: GPL-2.0
"""What was measured for one row."""

from dataclasses import dataclass
from typing import Any

from .measure import Measurement
from .rows import BURSTS, Row


@dataclass(frozen=True)
class Entry:
    row: Row
    # For `c`, `rust` or `reference`, each run that succeeded. A column that was not tried is absent.
    runs: dict[str, list[Measurement]]

    @property
    def in_bursts(self) -> bool:
        return self.row.stage.apart == BURSTS.apart

    def instructions(self, column: str, whose: str = "host") -> float | None:
        """`whose` is `host`, `transport` or `device`, or `ns_per_message` for all: one takes the guest's clock 1 ns."""
        runs = self.runs.get(column)
        return runs[0].get(whose) if runs and self.row.is_counted else None

    @property
    def ratio(self) -> float | None:
        c, rust = self.instructions("c"), self.instructions("rust")
        return c / rust if c and rust else None

    def as_json(self) -> dict[str, Any]:
        counts = {column: count for column in self.runs if (count := self.instructions(column, "ns_per_message"))}
        host = {column: count for column in self.runs if (count := self.instructions(column))}
        return {"name": self.row.name, "instructions": counts, "host_instructions": host, "ratio": self.ratio,
                "goal": self.row.goal, "runs": self.runs}

# SPDX-License-Identifier: GPL-2.0
"""What was measured for one row."""

from dataclasses import dataclass
from typing import Any

from .measure import Measurement
from .rows import BURSTS, MEMORY, Row


@dataclass(frozen=True)
class Entry:
    row: Row
    # For `c`, `rust` or `reference`, each run that succeeded. A column that was not tried is absent.
    runs: dict[str, list[Measurement]]

    @property
    def in_bursts(self) -> bool:
        return self.row.stage.apart == BURSTS.apart

    @property
    def counted(self) -> bool:
        return self.row != MEMORY and not self.row.stage.wall_clock and not self.in_bursts

    def instructions(self, column: str) -> float | None:
        """The guest's clock advances 1 ns for each instruction."""
        runs = self.runs.get(column)
        return float(runs[0]["ns_per_message"]) if runs and self.counted else None

    @property
    def ratio(self) -> float | None:
        c, rust = self.instructions("c"), self.instructions("rust")
        return c / rust if c and rust else None

    def as_json(self) -> dict[str, Any]:
        counts = {column: count for column in self.runs if (count := self.instructions(column))}
        return {"name": self.row.name, "instructions": counts, "ratio": self.ratio, "goal": self.row.goal,
                "runs": self.runs}

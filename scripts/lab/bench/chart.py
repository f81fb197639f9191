# SPDX-License-Identifier: GPL-2.0
"""The benchmark's chart: the host's cost of each row with default settings, as a share of the C module's."""

from collections.abc import Sequence

from .results import Entry
from .rows import Stage

WIDTH, LEFT, BARS, TOP, PITCH = 720, 130, 420, 56, 24
C_COLOUR, RUST_COLOUR = "#c4c9d0", "#c8501e"


def render(entries: Sequence[Entry]) -> str:
    shares = {entry.row.name: 1 / entry.ratio for entry in entries if entry.ratio and entry.row.stage == Stage()}
    full = BARS / max([1.0, *shares.values()])
    height = TOP + PITCH * len(shares) + 8
    parts = [
        "<!-- SPDX-License-Identifier: GPL-2.0 -->",
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        f'<text x="{LEFT}" y="20" font-weight="bold">Host instructions per message, both ends '
        '(shorter is better)</text>',
    ]
    for x, colour, label in ((LEFT, C_COLOUR, "C module"), (LEFT + 100, RUST_COLOUR, "Rust module")):
        parts += [f'<rect x="{x}" y="31" width="12" height="12" fill="{colour}"/>',
                  f'<text x="{x + 17}" y="42">{label}</text>']
    for index, (name, share) in enumerate(shares.items()):
        y = TOP + PITCH * index
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{full:.1f}" height="18" fill="{C_COLOUR}"/>',
            f'<rect x="{LEFT}" y="{y + 3}" width="{full * share:.1f}" height="12" fill="{RUST_COLOUR}"/>',
            f'<text x="{LEFT + BARS + 8}" y="{y + 14}">{share:.0%} of the C module</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])

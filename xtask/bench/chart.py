"""Draws each figure's ratio as a share of its bound. Takes the SVG to write, and then files of figures."""

import html
import math
import sys
from pathlib import Path

from figures import Figure, load

ROW, TOP, LABELS, PER_DOUBLING, WIDTH = 22, 34, 330, 62, 860
# The scale doubles with each step, from this share of the bound.
LEAST = 1 / 8
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 } line { stroke: #d1d9e0 } .bound { stroke: #1f2328 }
.met { fill: #2f81a8 } .missed { fill: #c8642c } .paper { fill: #fff }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } line { stroke: #3d444d } .bound { stroke: #e6edf3 } .paper { fill: #0d1117 }
}
"""


def position(share: float) -> int:
    return LABELS + round(PER_DOUBLING * math.log2(max(share, LEAST * 1.05) / LEAST))


def draw(figures: list[Figure]) -> str:
    height = TOP + ROW * len(figures) + 8
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}"><style>{STYLE}</style>']
    parts.append(f'<rect class="paper" width="{WIDTH}" height="{height}"/>')
    for share, name in [
        (0.25, "a quarter"),
        (0.5, "half"),
        (1, "the bound"),
        (2, "twice"),
        (4, "4 times"),
        (8, "8 times"),
    ]:
        x, kind = position(share), "bound" if share == 1 else "grid"
        parts.append(f'<line class="{kind}" x1="{x}" x2="{x}" y1="{TOP - 8}" y2="{height - 6}"/>')
        parts.append(f'<text x="{x}" y="18" text-anchor="middle">{name}</text>')
    for row, figure in enumerate(figures):
        y, share = TOP + ROW * row, figure.ratio / (figure.bound or 1)
        end, kind = position(share), "met" if share <= 1 else "missed"
        parts.append(
            f'<text x="{LABELS - 8}" y="{y + 12}" text-anchor="end">{html.escape(figure.what.replace("`", ""))}</text>'
        )
        parts.append(f'<rect class="{kind}" x="{LABELS}" y="{y}" width="{end - LABELS}" height="15"/>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(draw([figure for name in sys.argv[2:] for figure in load(Path(name)) if figure.bound]))

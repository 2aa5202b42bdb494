"""The README's chart, drawn from the tables of networks in docs/performance.md."""

import itertools
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from voxc_runtime import VoxcError

from .measure import BFLOAT16, FLOAT32

DOCS = Path(__file__).parents[1] / "docs"
_BAR = 0.4  # of the distance between two networks


def network_ratios(page: str) -> dict[str, dict[str, float]]:
    """By precision and network. The first table under the heading Networks is float32's, and the second bfloat16's."""
    section = page.partition("## Networks\n")[2].partition("\n## ")[0]
    blocks = itertools.groupby(section.splitlines(), lambda line: line.startswith("|"))
    tables = [[[cell.strip() for cell in row.split("|")] for row in rows] for is_table, rows in blocks if is_table]
    if len(tables) < 2:
        raise VoxcError("the chart needs two tables under '## Networks': float32's, and then bfloat16's")
    return {
        precision: {row[head.index("name")]: float(row[head.index("ratio")].removesuffix("x")) for row in rows}
        for precision, (head, _, *rows) in zip((FLOAT32, BFLOAT16), tables)
    }


def draw_chart(page: Path, picture: Path) -> None:
    ratios = network_ratios(page.read_text(encoding="utf-8"))
    ranks = ratios[BFLOAT16] | ratios[FLOAT32]
    names = sorted(ranks, key=ranks.__getitem__)
    figure = Figure(figsize=(7.5, 0.8 + 0.42 * len(names)), layout="constrained")
    axes = figure.subplots()
    for (precision, by_name), offset in zip(ratios.items(), (_BAR / 2, -_BAR / 2), strict=True):
        bars = axes.barh([names.index(name) + offset for name in by_name], [*by_name.values()], _BAR, label=precision)
        axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize="small")
    axes.set_yticks(range(len(names)), names)
    axes.legend(loc="lower right", frameon=False)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("times as fast as the fastest of PyTorch, ONNX Runtime\nand OpenVINO in the same precision")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "voxc"}):  # the same figures then give the same file
        figure.savefig(picture, metadata={"Date": None, "Creator": None})

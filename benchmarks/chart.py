"""The README's chart, drawn from the table of networks in docs/performance.md."""

import itertools
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def network_ratios(page: str) -> dict[str, float]:
    """From the first table under the heading Networks."""
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), page.partition("## Networks\n")[2].splitlines())
    head, _, *rows = ([cell.strip() for cell in line.split("|")] for line in itertools.takewhile(bool, lines))
    return {row[head.index("name")]: float(row[head.index("ratio")].removesuffix("x")) for row in rows}


def draw_chart(page: Path, picture: Path) -> None:
    ratios = dict(sorted(network_ratios(page.read_text(encoding="utf-8")).items(), key=lambda item: item[1]))
    figure = Figure(figsize=(7, 0.8 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("times as fast as the fastest of PyTorch, ONNX Runtime and OpenVINO")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "voxc"}):  # the same figures then give the same file
        figure.savefig(picture, metadata={"Date": None, "Creator": None})

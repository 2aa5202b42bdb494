"""The options that say how a scan is labelled."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._errors import ArgumentError

# The ending of a result that voxc names. Masks are a folder.
FORMATS = {"seg": ".seg.dcm", "rtstruct": ".rtstruct.dcm", "masks": ""}


@dataclass(frozen=True)
class Options:
    """None is the recipe's choice, or else the convention's. What uses an option checks it."""

    convention: str | None = None
    overlap: float | None = None
    blend: str | None = None
    pad_mode: str | None = None
    mirror: str | Sequence[int] | None = None
    axes: str | None = None
    orient: str | None = None
    regions: str | Sequence[int] | None = None
    scores: bool = False
    window: str | Sequence[int] | None = None
    threads: int | None = None
    modality: str | None = None
    spacing: str | Sequence[float] | None = None
    postprocessing: bool = True
    scores_are: str | None = None
    ensemble: str = "full"
    probabilities: bool = False
    only: str | Sequence[str | int] | None = None
    format: str | None = None

    def __post_init__(self) -> None:
        if self.scores and self.probabilities:
            raise ArgumentError("a result has either scores or probabilities; ask for one or the other")
        if self.only is not None and self.gives != "labels":
            raise ArgumentError(f"only chooses among labels, and {self.gives} gives none; ask for one or the other")
        if self.format is not None:
            if self.format not in FORMATS:
                raise ArgumentError(f"format must be one of {', '.join(FORMATS)}, not {self.format!r}")
            self.check_gives_labels(f"the format {self.format}")

    def check_gives_labels(self, user: str) -> None:
        if self.gives != "labels":
            raise ArgumentError(f"{user} holds labels, and {self.gives} gives none; ask for one or the other")

    @property
    def gives(self) -> str:
        return "probabilities" if self.probabilities else "scores" if self.scores else "labels"

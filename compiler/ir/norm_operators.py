"""Frozen descriptions of normalisation in training. They need no TVM, so a cached kernel loads without it."""

from dataclasses import dataclass

from .view import View


@dataclass(frozen=True)
class Normalization:
    """Reads the source, then the weight, the bias, and the running mean and variance, where it has them.

    It writes the result, and the mean and the variance that it used, as float64 of shape (samples, groups).
    """

    view: View  # (N, C, voxels)
    groups: int  # of channels
    per_sample: bool  # or the statistics span the batch
    epsilon: float
    weighted: bool
    biased: bool
    running: bool  # the statistics are given, and so have no gradient

    @property
    def sets(self) -> dict[str, int]:
        """The axes of the statistics."""
        return {"sample": self.view.shape[0] if self.per_sample else 1, "group": self.groups}

    @property
    def parameter(self) -> View:
        return View.planar(self.view.shape[1:2], self.view.dtype)

    @property
    def statistic(self) -> View:
        return View.planar(tuple(self.sets.values()), "float64")

    @property
    def reads(self) -> list[View]:
        return [self.view, *[self.parameter] * (self.weighted + self.biased + 2 * self.running)]

    @property
    def writes(self) -> list[View]:
        return [self.view, self.statistic, self.statistic]


@dataclass(frozen=True)
class NormalizationGradients:
    """Reads the source, the result's gradient, the mean, the variance and any weight. Writes the wanted gradients."""

    forward: Normalization
    wanted: tuple[bool, bool, bool]  # of the source, the weight and the bias

    @property
    def reads(self) -> list[View]:
        norm = self.forward
        return [norm.view, norm.view, norm.statistic, norm.statistic, *[norm.parameter] * norm.weighted]

    @property
    def writes(self) -> list[View]:
        views = (self.forward.view, self.forward.parameter, self.forward.parameter)
        return [view for view, is_wanted in zip(views, self.wanted) if is_wanted]

"""The settings of a recipe's steps. Each checks itself."""

from dataclasses import dataclass

from .._errors import ArgumentError
from .settings import choice, flag, items, real, reals, settle, text, whole, wholes

HIGHEST_LABEL = 65535
TORCH_MODES = ("linear", "nearest", "nearest-exact")


@dataclass(frozen=True)
class Channel:
    """An input channel, and how its intensities are normalised.

    Schemes:
        none
        ct: clips to `bounds`, then takes (x - mean) / std.
        range: maps `bounds` onto `to`, and clips there if `clip`.
        zscore: by the scan's own mean and deviation. `masked` leaves the zero background out of both, and at zero.
        rescale: maps the scan's own range onto 0 to 1.
        rgb: divides by 255.
    """

    name: str = ""
    scheme: str = "none"
    bounds: tuple[float, ...] | None = None
    mean: float = 0.0
    std: float = 1.0
    to: tuple[float, ...] = (0.0, 1.0)
    clip: bool = True
    masked: bool = False

    def __post_init__(self) -> None:
        text("a channel's name", self.name)
        choice("a channel's scheme", self.scheme, ("none", "ct", "range", "zscore", "rescale", "rgb"))
        flag("clip", self.clip)
        flag("masked", self.masked)
        settle(self, mean=real("mean", self.mean), std=real("std", self.std), to=reals("to", self.to, (2,)))
        if self.std < 0:
            raise ArgumentError(f"std must not be negative, and is {self.std}")
        if self.bounds is not None or self.scheme in ("ct", "range"):
            low, high = reals("the intensity range", self.bounds, (2,))
            if low > high or (low == high and self.scheme == "range"):
                raise ArgumentError(f"the intensity range must go from low to high, not from {low:g} to {high:g}")
            settle(self, bounds=(low, high))

    def describe(self) -> str:
        low, high = self.bounds or (0, 0)
        return {
            "none": "as it is",
            "ct": f"clipped to {low:g} .. {high:g}, then (x - {self.mean:g}) / {self.std:g}",
            "range": f"{low:g} .. {high:g} onto {self.to[0]:g} .. {self.to[1]:g}{', clipped' * self.clip}",
            "zscore": "z-score" + " of the nonzero region" * self.masked,
            "rescale": "its own range onto 0 .. 1",
            "rgb": "divided by 255",
        }[self.scheme]


@dataclass(frozen=True)
class Resampling:
    """The order of the spline. The rest is nnU-Net's rule for thick slices, which MONAI's convention ignores."""

    order: int = 1
    order_z: int = 0  # along the coarse axis, where that is resampled apart
    separate_z: bool | None = None  # None: where the spacings differ by more than `anisotropy` times
    anisotropy: float = 3.0
    # nnU-Net's other resampler calls PyTorch's `interpolate`. Where an axis is resampled apart, these are its modes in
    # the slices and between them. Elsewhere it is linear.
    torch_modes: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        settle(
            self,
            order=whole("the order of resampling", self.order, 0, 5),
            order_z=whole("the order of resampling between slices", self.order_z, 0, 5),
            anisotropy=real("the threshold of anisotropy", self.anisotropy),
        )
        if self.separate_z is not None:
            flag("separate_z", self.separate_z)
        if self.torch_modes is not None:
            modes = items("torch_modes", self.torch_modes, (2,))
            settle(self, torch_modes=tuple(choice("each of torch_modes", mode, TORCH_MODES) for mode in modes))

    def describe(self) -> str:
        return {0: "nearest", 1: "linear", 3: "cubic"}.get(self.order, f"splines of order {self.order}")


@dataclass(frozen=True)
class KeepLargest:
    """Of the voxels with any of these labels, the largest connected part stays, and the rest become `background`."""

    labels: tuple[int, ...]
    background: int = 0

    def __post_init__(self) -> None:
        settle(
            self,
            labels=wholes("the labels to keep the largest part of", self.labels, 0, HIGHEST_LABEL),
            background=whole("the background's label", self.background, 0, HIGHEST_LABEL),
        )

    def describe(self) -> str:
        return "+".join(map(str, self.labels)) + f" (the rest become {self.background})" * bool(self.background)

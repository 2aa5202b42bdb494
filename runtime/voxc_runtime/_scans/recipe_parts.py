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
        percentiles: as range, where `bounds` are percentiles of the scan's values.
        zscore: by the scan's own mean and deviation.
        rescale: maps the scan's own range onto `to`.
        rgb: divides by 255.

    `masked` leaves the zero background at zero, and out of a z-score. `joint` takes the statistics of all the channels.
    """

    name: str = ""
    scheme: str = "none"
    bounds: tuple[float, ...] | None = None
    mean: float = 0.0
    std: float = 1.0
    to: tuple[float, ...] = (0.0, 1.0)
    clip: bool = True
    masked: bool = False
    joint: bool = False

    def __post_init__(self) -> None:
        text("a channel's name", self.name)
        choice("a channel's scheme", self.scheme, ("none", "ct", "range", "percentiles", "zscore", "rescale", "rgb"))
        flag("clip", self.clip)
        flag("masked", self.masked)
        flag("joint", self.joint)
        settle(self, mean=real("mean", self.mean), std=real("std", self.std), to=reals("to", self.to, (2,)))
        if self.std < 0:
            raise ArgumentError(f"std must not be negative, and is {self.std}")
        if self.bounds is not None or self.scheme in ("ct", "range", "percentiles"):
            low, high = reals("the intensity range", self.bounds, (2,))
            if low > high or (low == high and self.scheme in ("range", "percentiles")):
                raise ArgumentError(f"the intensity range must go from low to high, not from {low:g} to {high:g}")
            if self.scheme == "percentiles" and (low < 0 or high > 100):
                raise ArgumentError(f"percentiles must be from 0 to 100, not {low:g} and {high:g}")
            settle(self, bounds=(low, high))

    def describe(self) -> str:
        low, high = self.bounds or (0, 0)
        onto = f"onto {self.to[0]:g} .. {self.to[1]:g}"
        return {
            "none": "as it is",
            "ct": f"clipped to {low:g} .. {high:g}, then (x - {self.mean:g}) / {self.std:g}",
            "range": f"{low:g} .. {high:g} {onto}{', clipped' * self.clip}",
            "percentiles": f"the percentiles {low:g} .. {high:g} {onto}{', clipped' * self.clip}",
            "zscore": "z-score" + " of the nonzero region" * self.masked,
            "rescale": f"its own range {onto}",
            "rgb": "divided by 255",
        }[self.scheme] + ", over all the channels" * self.joint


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
    as_v1: bool = False  # nnU-Net v1 has another rule for which axis of its scores is the coarse one

    def __post_init__(self) -> None:
        settle(
            self,
            order=whole("the order of resampling", self.order, 0, 5),
            order_z=whole("the order of resampling between slices", self.order_z, 0, 5),
            anisotropy=real("the threshold of anisotropy", self.anisotropy),
        )
        flag("as_v1", self.as_v1)
        if self.separate_z is not None:
            flag("separate_z", self.separate_z)
        if self.torch_modes is not None:
            modes = items("torch_modes", self.torch_modes, (2,))
            settle(self, torch_modes=tuple(choice("each of torch_modes", mode, TORCH_MODES) for mode in modes))

    def describe(self) -> str:
        return {0: "nearest", 1: "linear", 3: "cubic"}.get(self.order, f"splines of order {self.order}")


@dataclass(frozen=True)
class Resize:
    """To a number of voxels, as PyTorch's `interpolate` does it. An axis of size -1 stays as it is."""

    size: tuple[int, ...]
    mode: str = "linear"
    align_corners: bool = False

    def __post_init__(self) -> None:
        settle(self, size=wholes("the size to resize to", items("the size to resize to", self.size, (3,)), -1, 1 << 12))
        if 0 in self.size:
            raise ArgumentError(
                f"the size to resize to must be positive, or -1 for an axis that stays, not {self.size}"
            )
        choice("the mode of a resize", self.mode, (*TORCH_MODES, "area"))
        if flag("align_corners", self.align_corners) and self.mode != "linear":
            raise ArgumentError(f"only a linear resize aligns corners, and this one is {self.mode}")

    def describe(self) -> str:
        sizes = " x ".join(str(size) if size > 0 else "any" for size in self.size)
        return f"to {sizes} voxels, {self.mode}" + ", with the corners aligned" * self.align_corners


@dataclass(frozen=True)
class KeepLargest:
    """Of the voxels with any of these labels, the `count` largest parts stay, and the rest become `background`.

    A `connectivity` of 1 joins voxels that share a face, 2 an edge, and 3 a corner.
    """

    labels: tuple[int, ...]
    background: int = 0
    connectivity: int = 3
    count: int = 1

    def __post_init__(self) -> None:
        settle(
            self,
            labels=wholes("the labels to keep the largest part of", self.labels, 0, HIGHEST_LABEL),
            background=whole("the background's label", self.background, 0, HIGHEST_LABEL),
            connectivity=whole("connectivity", self.connectivity, 1, 3),
            count=whole("the count of parts to keep", self.count, 1, 1 << 16),
        )

    def describe(self) -> str:
        notes = [
            *[f"{self.count} of them"] * (self.count > 1),
            *[f"joined by {'faces' if self.connectivity == 1 else 'edges'}"] * (self.connectivity < 3),
            *[f"the rest become {self.background}"] * bool(self.background),
        ]
        return "+".join(map(str, self.labels)) + f" ({', '.join(notes)})" * bool(notes)

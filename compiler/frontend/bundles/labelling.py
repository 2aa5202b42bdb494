"""From a bundle's postprocessing to the rest of its recipe."""

import ast
from dataclasses import replace
from typing import Any

from voxc_runtime._toolchain import KeepLargest, Recipe, Resampling

from .transforms import Transform, transforms_of


class Labelling:
    """Takes the transforms in turn. Labels always come back to the scan's grid, by the nearest voxel unless it says."""

    def __init__(self, chain: Any) -> None:
        self._activation: Transform | None = None
        self._inversion: Transform | None = None
        self._threshold: Transform | None = None
        self._scores_are: str | None = None
        self._function: str | None = None  # the activation that comes before the scores are resampled
        self._is_discrete = self._is_one_hot = self._interpolates = self._labels_first = False
        self._painted: dict[int, int] = {}  # each channel's label, in the order of painting
        self._largest: list[Transform] = []
        steps = {
            "Activations": self._activate,
            "Invert": self._invert,
            "AsDiscrete": self._discretise,
            "Lambda": self._paint,
            "KeepLargestConnectedComponent": self._keep_largest,
            "SaveImage": self._save,
        }
        for transform in transforms_of(chain, "pred", steps):
            steps[transform.kind](transform)

    def completed(self, recipe: Recipe, classes: int) -> Recipe:
        """`classes` counts the channels of the network's scores."""
        is_sigmoid = self._activation and self._activation.for_key("sigmoid", False) and not self._is_discrete
        masks = self._threshold or (self._activation if is_sigmoid else None)
        if masks and classes > 1 and sorted(self._painted) != list(range(classes)):
            raise masks.unsupported(f"that gives {classes} masks, with no rule that paints each into one result")
        regions = tuple(label for _, label in sorted(self._painted.items()))
        is_linear = self._interpolates and (recipe.resize or recipe.image_resampling.order)
        return replace(
            recipe,
            score_resampling=Resampling(int(bool(is_linear))),
            activation=self._function,
            scores_are=self._scores_are,
            regions=regions,
            paint_order=() if list(self._painted) == sorted(self._painted) else tuple(self._painted),
            postprocessing=tuple(
                step for transform in self._largest for step in _parts(transform, regions or range(max(classes, 2)))
            ),
            labels_first=self._labels_first,
        )

    def _activate(self, transform: Transform) -> None:
        transform.takes("sigmoid", "softmax", other=None, dim=0)
        if not (chosen := [name for name in ("sigmoid", "softmax") if transform.for_key(name, False)]):
            return
        if self._activation or self._is_discrete or len(chosen) > 1:
            raise transform.unsupported("after another activation, or after AsDiscreted")
        self._activation, self._scores_are = transform, "logits"
        self._function = None if self._interpolates else chosen[0]

    def _invert(self, transform: Transform) -> None:
        transform.takes(
            *("transform", "orig_keys", "meta_keys", "orig_meta_keys", "meta_key_postfix"),
            *("nearest_interp", "to_tensor", "device"),
            post_func=None,
        )
        self._interpolates = not transform.for_key("nearest_interp", True)
        if self._inversion or (self._interpolates and (self._is_one_hot or (self._threshold and not self._painted))):
            raise transform.unsupported("a second time" if self._inversion else "that interpolates masks")
        self._labels_first |= self._interpolates and self._is_discrete
        self._inversion = transform

    def _discretise(self, transform: Transform) -> None:
        transform.takes("argmax", "threshold", "to_onehot", rounding=None, dim=0, keepdim=True)
        self._is_one_hot |= bool(transform.for_key("to_onehot", None))
        threshold = transform.for_key("threshold", None)
        if self._labels_first and (threshold is not None or transform.for_key("argmax", False)):
            raise transform.unsupported("after the labels are finished")
        if transform.for_key("argmax", False):
            if threshold is not None or self._threshold:
                raise transform.unsupported("with both argmax and a threshold")
            self._is_discrete = True
        elif threshold is not None:
            if self._is_discrete or threshold not in ((0.5,) if self._activation else (0, 0.5)):
                raise transform.unsupported(f"with the threshold {threshold}, and not one at a probability of 0.5")
            self._scores_are = self._scores_are or ("probabilities" if threshold else "logits")
            self._threshold, self._is_discrete = transform, True

    def _paint(self, transform: Transform) -> None:
        """The one function that voxc knows gives each voxel the label of the first of several masks that has it."""
        transform.takes("func", "inv_func", "track_meta", overwrite=True)
        painted = _painting(transform.component.syntax("func"))
        if not painted or not self._threshold or self._painted or self._largest:
            raise transform.unsupported("with a func other than a chain of torch.where that turns masks into labels")
        self._painted = painted

    def _keep_largest(self, transform: Transform) -> None:
        transform.takes("applied_labels", "is_onehot", "independent", "connectivity", "num_components")
        if not self._is_discrete or (self._inversion and self._labels_first):
            raise transform.unsupported("before AsDiscreted, or after an Invertd of finished labels")
        self._largest.append(transform)
        self._labels_first = self._inversion is None

    def _save(self, transform: Transform) -> None:
        resamples = not self._inversion and transform.get("resample", False)
        if transform.get("scale", None) or (resamples and transform.get("mode", "nearest") != "nearest"):
            raise transform.unsupported("with a scale, or with a mode other than nearest")


def _painting(function: ast.expr | None) -> dict[int, int]:
    """From `lambda x: torch.where(x[[2]] > 0, 4, torch.where(...))`. It is empty for any other function."""
    if not (isinstance(function, ast.Lambda) and len(function.args.args) == 1):
        return {}
    rest, firsts, name = function.body, dict[int, int](), function.args.args[0].arg
    while ast.unparse(rest) != "0":
        match rest:
            case ast.Call(callee, [ast.Compare(ast.Subscript(ast.Name(mask), index)) as test, label, rest], []):
                channel, value = ast.unparse(index).strip("[]"), ast.unparse(label)
                is_mask = mask == name and ast.unparse(test).endswith(("] > 0", "] == 1", "] > 0.5"))
                if ast.unparse(callee) == "torch.where" and is_mask and channel.isdecimal() and value.isdecimal():
                    firsts.setdefault(int(channel), int(value))
                    continue
        return {}
    return dict(reversed(firsts.items()))


def _parts(transform: Transform, possible: tuple[int, ...] | range) -> list[KeepLargest]:
    given = transform.get("applied_labels", None)
    labels = [label for label in possible if label] if given is None else given if isinstance(given, list) else [given]
    if 0 in labels:
        raise transform.unsupported("with the background, or a channel 0, among its applied_labels")
    groups = [(label,) for label in labels] if transform.get("independent", True) else [tuple(labels)]
    connectivity, count = transform.get("connectivity", None) or 3, transform.get("num_components", 1)
    with transform.checking():
        return [KeepLargest(group, 0, connectivity, count) for group in groups]

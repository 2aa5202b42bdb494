"""Ranks a kernel's candidates: XGBoost learns what the templates' own estimates get wrong."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import xgboost

from ..ir.layers import Templated
from ..schedules.template import Template
from ..target import Device

Features = dict[str, float]

_SETTINGS = {
    "objective": "rank:pairwise",
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 8,
    "lambdarank_normalization": False,
    "base_score": 0,
    "max_depth": 4,
    "eta": 0.15,
    "min_child_weight": 0.5,
    "colsample_bynode": 0.5,
    "max_bin": 64,
    "nthread": 1,
    "verbosity": 0,
}
_TREES = 50
_OWN_WEIGHT = 4  # the kernel's own timings, against those of another
_ESTIMATE_WEIGHT = 2  # log-odds that a candidate is the faster, where its estimate is e times lower
_ESTIMATE = "log cycles per operation"
ESTIMATES = (_ESTIMATE, "relative_work")  # the features that a template's estimate of its time gives


@dataclass(frozen=True)
class Group:
    """Candidates whose times compare: of one kernel on one machine. A failure takes infinitely long."""

    features: Sequence[Features]
    seconds: Sequence[float]


def features_of(template: Template, kernel: Templated, target: Device) -> Features:
    """Knobs, what the template derives from them, and the facts that tell kernels and targets apart."""
    named: dict[str, Any] = {f"is {template.name}": 1, **template.features(kernel, target)}
    named |= {f"{template.name} {knob}": value for knob, value in template.knobs.items()}
    window = getattr(kernel.operator, "convolution", kernel.operator)
    named |= {key: getattr(window, key, None) for key in ("group_channels", "group_filters", "kernel", "stride")}
    own = kernel.views
    named |= {f"{name} is channels-last": view.is_channels_last for name, view in own.items() if view.shape[1:]}
    shape = (own.get("source") or own["result"]).shape
    named |= {"voxels": math.prod(shape[:1] + shape[2:]), "width": shape[-1], "vector bytes": target.vector_bytes}
    if cycles := template.cycles(kernel, target):
        named[_ESTIMATE] = math.log(cycles * target.vector_bytes / (kernel.flops or math.prod(shape)))

    features: Features = {}
    for name, value in named.items():
        if isinstance(value, tuple):
            features |= {f"{name} {axis}": float(size) for axis, size in enumerate(value)}
            features[name] = float(math.prod(value))
        elif isinstance(value, str):
            features[f"{name} is {value}"] = 1.0
        elif value is not None:
            features[name] = float(value)
    return features


class CostModel:
    """With nothing to learn from, it ranks by the estimates alone."""

    def __init__(self, own: Group, others: Iterable[Group] = (), seed: int = 0) -> None:
        groups = [group for group in (own, *others) if len(set(group.seconds)) > 1]
        self._names = sorted({name for group in groups for row in group.features for name in row})
        self._booster = None
        if groups:
            data = self._matrix(groups)
            data.set_info(
                label=np.concatenate([min(group.seconds) / np.array(group.seconds) for group in groups]),
                group=[len(group.seconds) for group in groups],
                weight=[_OWN_WEIGHT if group is own else 1 for group in groups],
            )
            self._booster = xgboost.train(_SETTINGS | {"seed": seed}, data, _TREES)

    def scores(self, candidates: Sequence[Features]) -> list[float]:
        """Higher is faster."""
        if self._booster is None or not candidates:
            return _priors(candidates)
        scores: npt.NDArray[Any] = self._booster.predict(self._matrix([Group(candidates, ())]), output_margin=True)
        return list(map(float, scores))

    def _matrix(self, groups: Sequence[Group]) -> xgboost.DMatrix:
        # Trees split on values, and would learn nothing from a feature that is either 1 or missing.
        rows = [[row.get(name, -1.0) for name in self._names] for group in groups for row in group.features]
        priors = [prior for group in groups for prior in _priors(group.features)]
        return xgboost.DMatrix(np.nan_to_num(np.array(rows, np.float32)), base_margin=priors, nthread=1)


def _priors(candidates: Sequence[Features]) -> list[float]:
    """A template with no estimate is taken to be middling."""
    middle = statistics.median([row[_ESTIMATE] for row in candidates if _ESTIMATE in row] or [0])
    return [-_ESTIMATE_WEIGHT * row.get(_ESTIMATE, middle) for row in candidates]

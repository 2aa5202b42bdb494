"""Whether a model's scores are logits or probabilities. A scan's values never decide it."""

import re
from collections.abc import Sequence

from .._errors import ArgumentError
from .._module import Module
from .fitting import scores_port

SCORE_KINDS = ("logits", "probabilities")
# How a manifest's description of its kernels ends.
_ENDINGS = {
    "logits": r"\b(((de)?conv [^+]*|linear|mat mul)( \+ (add|multiply))*|(leaky_)?relu)$",
    "probabilities": r"\b(sigmoid|softmax)$",
}


def score_kind(modules: Sequence[Module]) -> str | None:
    """None where a module's graph does not show it."""
    kinds = set(map(_kind, modules))
    if kinds.issuperset(SCORE_KINDS):
        raise ArgumentError(
            "some modules of the ensemble give logits and others probabilities, which cannot be averaged; "
            "export them all with their last activation, or all without"
        )
    return kinds.pop() if len(kinds) == 1 else None


def threshold(kind: str | None) -> float:
    """The score above which a channel paints its label."""
    if kind is None:
        raise ArgumentError(
            "each channel's label is painted where its probability is over 0.5, and the model's graph does not show "
            "whether its scores are logits or probabilities; say which with --scores-are (scores_are= in Python), or "
            "with `are` under [scores] in a recipe"
        )
    return 0 if kind == "logits" else 0.5


def _kind(module: Module) -> str | None:
    if "score_kinds" in module._manifest:
        return module._manifest["score_kinds"].get(scores_port(module, slices=True).name)
    # Before format 3 a module kept only its list of kernels. With one output, the last of them computes it.
    words = [kernel["operator"] for kernel in module._manifest["kernels"]] if len(module._outputs) == 1 else []
    described = " + ".join(each for each in words if each not in ("copy", "resize", "slice"))
    return next((kind for kind, ending in _ENDINGS.items() if re.search(ending, described)), None)

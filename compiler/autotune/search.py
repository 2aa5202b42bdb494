"""Proposes the candidates to measure next. The spaces are large and mostly bad, so it samples and mutates."""

import functools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from ..records.file import Record
from ..records.knobs import Space, restore
from ..schedules.template import Template
from ..target import Device
from .cost_model import CostModel, Features, Group, features_of

_T = TypeVar("_T")

BATCH = 8  # candidates between two fits of the model
_DRAWS = 300
_GENERATIONS, _PARENTS, _CHILDREN = 3, 12, 10
_MOST_HISTORY = 3000  # records of other kernels; a fit then takes about as long as one candidate


class Search:
    def __init__(self, space: Space, seed: int) -> None:
        self.space, self._rng = space, random.Random(seed)
        self._features: dict[Template, Features] = {}

    @functools.cached_property
    def _contenders(self) -> list[Template]:
        return self.space.contenders(self._rng)

    def group(self, measured: Mapping[Template, float]) -> Group:
        return Group([self._features_of(template) for template in measured], list(measured.values()))

    def propose(self, count: int, measured: Mapping[Template, float], others: Iterable[Group]) -> list[Template]:
        """None of them is measured already. There are fewer than `count` once the space runs out."""
        model = CostModel(self.group(measured), others, self._rng.randrange(1 << 30))
        scores: dict[Template, float] = {}

        def consider(templates: Iterable[Template]) -> None:
            fresh = [template for template in dict.fromkeys(templates) if template not in scores]
            scores.update(zip(fresh, model.scores([self._features_of(template) for template in fresh])))

        consider([*self._contenders, *self.space.sample(_DRAWS, self._rng)])
        fastest = sorted(measured, key=measured.__getitem__)[: _PARENTS // 3]
        for _ in range(_GENERATIONS):
            parents = fastest + sorted(scores, key=lambda template: -scores[template])[:_PARENTS]
            consider(self.space.mutate(parent, self._rng) for parent in parents for _ in range(_CHILDREN))
        self._features = {template: self._features[template] for template in measured}

        # An estimate may be wrong about a whole template, so each gets one trial with its default knobs.
        unseen = [each for each in self.space.defaults if not any(type(each) is type(own) for own in measured)][:count]
        open_ = {each: score for each, score in scores.items() if each not in measured and each not in unseen}
        novel = _novel(open_, [*measured, *unseen], min(count // 4, count - len(unseen)))
        open_ = {each: score for each, score in open_.items() if each not in novel}
        return unseen + novel + pick(open_, count - len(unseen) - len(novel), self._rng, _differ_little)

    def _features_of(self, template: Template) -> Features:
        if template not in self._features:
            self._features[template] = features_of(template, self.space.kernel, self.space.target)
        return self._features[template]


def pick(
    scores: Mapping[_T, float], count: int, rng: random.Random, alike: Callable[[_T, _T], bool] | None = None
) -> list[_T]:
    """The most promising, with no more than two alike, and in a whole batch one more by chance."""
    ranked = list(scores)
    rng.shuffle(ranked)  # for ties
    ranked.sort(key=lambda each: -scores[each])
    chosen: list[_T] = []
    for each in ranked:
        if len(chosen) >= count - count // BATCH:
            break
        if not alike or sum(alike(each, other) for other in chosen) < 2:
            chosen.append(each)
    rest = [each for each in ranked if each not in chosen]
    return chosen + rng.sample(rest, min(count - len(chosen), len(rest)))


def _novel(scores: Mapping[Template, float], tried: Sequence[Template], count: int) -> list[Template]:
    """The most promising that each have a knob at an untried value, of which the model can know nothing."""

    def settings(template: Template) -> set[tuple[str, str, object]]:
        return {(template.name, *setting) for setting in vars(template).items() if not isinstance(setting[1], tuple)}

    known = {setting for template in tried for setting in settings(template)}
    chosen: list[Template] = []
    for template in sorted(scores, key=lambda each: -scores[each]):
        if len(chosen) < count and not known >= settings(template):
            chosen.append(template)
            known |= settings(template)
    return chosen


def _differ_little(a: Template, b: Template) -> bool:
    return type(a) is type(b) and sum(x != y for x, y in zip(vars(a).values(), vars(b).values())) <= 1


def history(records: Sequence[Record], targets: Mapping[str, Device]) -> list[Group]:
    """What the model can learn from the records, the earlier ones first if there are too many."""
    groups: dict[object, list[tuple[Features, float]]] = defaultdict(list)
    for record in [record for record in records if record.target in targets and not record.gain][:_MOST_HISTORY]:
        try:
            target = targets[record.target]
            features = features_of(restore(record, target), record.kernel, target)
        except Exception:  # an edited record, or one of another version, only teaches nothing
            continue
        key = (record.kernel, record.target, record.processor, record.threads)
        groups[key].append((features, record.seconds or math.inf))
    return [Group(*zip(*rows)) for rows in groups.values()]

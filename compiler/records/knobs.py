"""The choices for one kernel: which are allowed, and how to draw and vary them."""

import dataclasses
import functools
import json
import random
from collections.abc import Iterable, Sequence
from typing import Any

from ..ir.layers import Templated
from ..schedules.backend import backend_of
from ..schedules.choice import choose, worth_trying
from ..schedules.template import Template
from ..target import Device
from .codec import decode, encode
from .file import Record

_ATTEMPTS = 20  # at drawing knobs that go together


class Unusable(Exception):
    """Says what is wrong with a record."""


def restore(record: Record, target: Device) -> Template:
    """The record's template, with no check of its knobs' values."""
    kind: Any = next((kind for kind in backend_of(target).TEMPLATES if kind.name == record.template), None)
    if kind is None:
        raise Unusable(f"names the template '{record.template}', which this version of voxc lacks")
    fields = {field.name: field for field in dataclasses.fields(kind)}
    if unknown := sorted(record.knobs.keys() - fields.keys()):
        raise Unusable(f"has the knob '{unknown[0]}', which {kind.name} lacks")
    for name, field in fields.items():
        if name not in record.knobs and field.default is dataclasses.MISSING:
            raise Unusable(f"lacks the knob '{name}'")
    try:
        template: Template = kind(**{name: decode(value) for name, value in record.knobs.items()})
        hash(template)
    except Exception as error:
        raise Unusable("has a knob of the wrong type") from error
    return template


class Space:
    def __init__(self, kernel: Templated, target: Device) -> None:
        self.kernel, self.target = kernel, target
        self.choices: dict[type[Template], dict[str, Sequence[Any]]] = {
            kind: kind.space(kernel, target) for kind in worth_trying(kernel, target)
        }

    @property
    def default(self) -> Template:
        return choose(self.kernel, self.target, "auto")

    @functools.cached_property
    def defaults(self) -> list[Template]:
        """The kernel's default, and then that of each other template. Their knobs may lie outside the choices."""
        others = (kind.default(self.kernel, self.target) for kind in self.choices if kind is not type(self.default))
        return [self.default, *others]

    def contenders(self, rng: random.Random) -> list[Template]:
        """The defaults, and what other estimates would make of them, the cheapest first. A record can hold each."""
        others = [each for kind in self.choices for each in kind.contenders(self.kernel, self.target, rng)]
        usable = [each for each in others if not self._stray_knob(each, self.kernel)]
        return sorted(dict.fromkeys(self.defaults + usable), key=lambda each: each.cycles(self.kernel, self.target))

    def validated(self, record: Record) -> Template:
        template = restore(record, self.target)
        if type(template) not in self.choices:
            raise Unusable(f"names the template '{template.name}', which does not suit its kernel")
        if name := self._stray_knob(template, record.kernel):
            value = json.dumps(encode(template.knobs[name]))
            raise Unusable(f"has {name}={value}, which is not a choice for its kernel")
        if not template.is_legal(self.kernel, self.target):
            raise Unusable(f"has knobs that do not go together on {self.target.name}")
        return template

    def sample(self, count: int, rng: random.Random) -> list[Template]:
        """At most `count` distinct draws: any template alike, and then any of its legal knobs alike."""
        drawn = []
        for kind in rng.choices(list(self.choices), k=count):
            for _ in range(_ATTEMPTS):
                template = kind(**{name: rng.choice(values) for name, values in self.choices[kind].items()})
                if template.is_legal(self.kernel, self.target):
                    drawn.append(template)
                    break
        return list(dict.fromkeys(drawn))

    def mutate(self, template: Any, rng: random.Random) -> Template:
        """With one or two knobs changed, or as it was if no change is legal."""
        choices = self.choices.get(type(template), {})
        names = [name for name, values in choices.items() if len(values) > 1]
        for _ in range(_ATTEMPTS if names else 0):
            changed = rng.choices(names, k=rng.choice((1, 1, 2)))
            changes = {name: _nearby(getattr(template, name), choices[name], rng) for name in changed}
            mutant: Template = dataclasses.replace(template, **changes)
            if mutant != template and mutant.is_legal(self.kernel, self.target):
                return mutant
        unchanged: Template = template
        return unchanged

    def _stray_knob(self, template: Template, made_on: Templated) -> str | None:
        """One that is no choice, and no default either here or for the kernel that it was tried on."""
        for name, value in template.knobs.items():
            offered = self.choices[type(template)].get(name, ())
            if template.takes_any_count and all(type(each) is int for each in offered):
                offered = [*offered, *range(1, max(offered, default=0))]
            defaults = (getattr(_default(type(template), own, self.target), name) for own in (self.kernel, made_on))
            if not _is_among(value, offered) and not _is_among(value, defaults):
                return name
        return None


@functools.lru_cache(maxsize=1024)
def _default(kind: type[Template], kernel: Templated, target: Device) -> Template:
    return kind.default(kernel, target)


def _is_among(value: Any, choices: Iterable[Any]) -> bool:
    """To Python, though not to a schedule, 2.0 is 2 and True is 1."""
    return any(value == each and json.dumps(encode(value)) == json.dumps(encode(each)) for each in choices)


def _nearby(value: Any, choices: Sequence[Any], rng: random.Random) -> Any:
    """A knob with a value for each axis changes along one axis."""
    if isinstance(value, tuple):
        near = [each for each in choices if sum(a != b for a, b in zip(each, value)) == 1]
        return rng.choice(near or choices)
    return rng.choice(choices)

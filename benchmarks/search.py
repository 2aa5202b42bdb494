"""Replays searches against a table of measured candidates, and counts the trials that each needs."""

import contextlib
import itertools
import math
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from voxc.autotune.builders import Builders
from voxc.autotune.cost_model import ESTIMATES, CostModel, Group, features_of
from voxc.autotune.runner import LocalRunner
from voxc.autotune.search import BATCH, pick
from voxc.autotune.tasks import Task, extract_tasks
from voxc.autotune.trials import Trials
from voxc.ir.operators import Convolution
from voxc.records.file import read_records
from voxc.schedules.template import Template
from voxc.target import device_of, load_target

from .tuning import layer_graph

_NEAR = 1.03
_TABLE_BATCH = 16


def _convolution(channels: int, filters: int, volume: tuple[int, ...], taps: int, **settings: Any) -> Convolution:
    padding = (settings.get("dilation", (1,))[0] * (taps // 2),) * 3
    window: dict[str, Any] = {"volume": volume, "kernel": (taps,) * 3, "before": padding, "after": padding}
    return Convolution(batch=1, channels=channels, filters=filters, **window, **settings)


# Each takes about a millisecond, and nothing was fitted on it. The second value says whether it is channels-last.
KERNELS = {
    "dense": (_convolution(40, 56, (11, 22, 26), 3), True),
    "strided": (_convolution(24, 72, (18, 30, 34), 3, stride=(2, 2, 2)), True),
    "pointwise": (_convolution(88, 200, (7, 18, 18), 1), True),
    "depthwise": (_convolution(120, 120, (9, 26, 30), 3, groups=120), True),
    "narrow": (_convolution(6, 4, (36, 44, 52), 3, dilation=(2, 2, 2)), False),
}


def measure_tables(names: Sequence[str], candidates: int, threads: int, file: Path) -> dict[str, Group]:
    """Each begins with the kernel's default. What the file holds is not measured again."""
    target, records, tables = device_of(load_target("host")), read_records(file) if file.exists() else [], {}
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Builders(Path(folder))) as builders:
        trials = Trials(builders, LocalRunner(Path(folder)), threads, file)
        for name in names:
            (task,) = extract_tasks(layer_graph(*KERNELS[name]), target)
            own = (task.kernel, target.name, trials.runner.machine.processor, threads)
            for record in records:
                if (record.kernel, record.target, record.processor, record.threads) == own:
                    task.resume(record)
            drawn = _draw(task, candidates)
            if task.space.default not in task.measured:  # the others are timed beside it
                trials.measure([(task, task.space.default)], math.inf)
            missing = [template for template in drawn if template not in task.measured]
            for start in range(0, len(missing), _TABLE_BATCH):
                print(f"{name}: {len(missing) - start} candidates to measure", file=sys.stderr)
                trials.measure([(task, each) for each in missing[start : start + _TABLE_BATCH]], math.inf)
            features = [features_of(template, task.kernel, target) for template in drawn]
            tables[name] = Group(features, [task.measured.get(template, math.inf) for template in drawn])
    return tables


def _draw(task: Task, count: int) -> list[Template]:
    """The default, and then in turn a contender, a mutation of the default and a random draw, as a tuner meets them."""
    space, rng = task.space, random.Random(0)
    contenders, draws = space.contenders(rng), space.sample(3000, rng)
    mutants = [space.mutate(space.default, rng) for _ in draws]
    mixed = itertools.chain(*itertools.zip_longest(contenders, mutants, draws, fillvalue=space.default))
    return list(dict.fromkeys([space.default, *mixed]))[:count]


def random_order(table: Group, seed: int) -> Iterator[int]:
    yield from random.Random(seed).sample(range(len(table.seconds)), len(table.seconds))


def guided_order(table: Group, seed: int, others: Sequence[Group] = (), learns: bool = True) -> Iterator[int]:
    """As the tuner chooses, but among the table's candidates. It sees only the times of those that it has tried."""
    rng, tried = random.Random(seed), list[int]()
    while left := [number for number in range(len(table.seconds)) if number not in tried]:
        seen = tried if learns else []
        own = Group([table.features[number] for number in seen], [table.seconds[number] for number in seen])
        scores = CostModel(own, others, rng.randrange(1 << 30)).scores([table.features[number] for number in left])
        batch = pick(dict(zip(left, scores)), BATCH, rng)
        tried += batch
        yield from batch


def _unestimated(table: Group) -> Group:
    """What is left shows how much the model learns by itself."""
    rows = [{name: value for name, value in row.items() if name not in ESTIMATES} for row in table.features]
    return Group(rows, table.seconds)


def trials_needed(table: Group, order: Iterator[int]) -> int:
    bar = _NEAR * min(table.seconds)
    return next(count for count, number in enumerate(order, 1) if table.seconds[number] <= bar)


def replay(tables: Mapping[str, Group], seeds: int) -> list[dict[str, Any]]:
    return [_replay_one(name, tables, seeds) for name in tables]


def _replay_one(name: str, tables: Mapping[str, Group], seeds: int) -> dict[str, Any]:
    table, others = tables[name], [table for other, table in tables.items() if other != name]
    searches: dict[str, Callable[[int], Iterator[int]]] = {
        "random": lambda seed: random_order(table, seed),
        "XGBoost": lambda seed: guided_order(table, seed, others),
        "XGBoost, no other kernels": lambda seed: guided_order(table, seed),
        "XGBoost, no cost model": lambda seed: guided_order(_unestimated(table), seed, list(map(_unestimated, others))),
        "cost model alone": lambda seed: guided_order(table, seed, learns=False),
    }
    medians = {
        search: statistics.median(trials_needed(table, order(seed)) for seed in range(seeds))
        for search, order in searches.items()
    }
    return {
        "kernel": name,
        "candidates": len(table.seconds),
        "failed": sum(map(math.isinf, table.seconds)),
        "default / best": round(table.seconds[0] / min(table.seconds), 2),
        "within 3%": sum(seconds <= _NEAR * min(table.seconds) for seconds in table.seconds),
        **medians,
        "XGBoost / random": round(medians["XGBoost"] / medians["random"], 2),
    }


def as_markdown(rows: Sequence[Mapping[str, Any]], seeds: int) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *([str(value) for value in row.values()] for row in rows)]
    return "\n".join(
        [
            f"Median trials, over {seeds} seeds, to come within 3% of the best candidate in the table.",
            "XGBoost starts from the priced cost model and from the other kernels' tables.",
            "",
            *(f"| {' | '.join(line)} |" for line in lines),
            "",
            f"Median of XGBoost / random: {statistics.median(row['XGBoost / random'] for row in rows):.2f}",
        ]
    )

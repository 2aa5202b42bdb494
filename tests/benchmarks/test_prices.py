"""Fitting the cost model's prices."""

import dataclasses
import random
import statistics
import tomllib

import pytest
from tuning import BuildersHere

from benchmarks import prices
from benchmarks.layer_file import Layer
from voxc.ir.operators import Convolution
from voxc.prices import KINDS, NOMINAL, Work
from voxc.records.file import read_records
from voxc.schedules.cpu.estimate import Estimate
from voxc_runtime import VoxcError


def test_the_fit_finds_the_prices_of_a_made_up_processor():
    rng, truth = random.Random(0), dataclasses.replace(NOMINAL, forward=3, past_l2=0.3)

    def timed(speed):
        work = Work(**{kind: rng.uniform(0, 1e6) for kind in ("multiply_adds", "forward", "past_l2")})
        return prices.Timed(Estimate(work, 1000, 0, 0, 0, 0), work.at(truth) / speed, 2)

    kernels = [[timed(speed) for _ in range(6)] for speed in range(1, 21)]
    found = prices.fit(kernels)
    # Each price is pulled a little toward 1, and work that was never seen stays there.
    assert 2 < found.forward < truth.forward
    assert truth.past_l2 < found.past_l2 < 0.5
    assert found.copies == pytest.approx(1, abs=0.01)
    nominal = statistics.fmean(prices.loss(kernel, NOMINAL) for kernel in kernels)
    assert statistics.fmean(prices.held_out_losses(kernels)) < 1.01 < nominal


def test_contenders_are_timed_once_and_give_a_table(tmp_path, monkeypatch):
    monkeypatch.setattr(prices, "Builders", BuildersHere)
    file, operator = (
        tmp_path / "p.jsonl",
        Convolution(batch=1, channels=16, filters=16, volume=(4, 6, 6), kernel=(1, 3, 3)),
    )
    file.touch()
    with pytest.raises(VoxcError, match="has no times"):
        prices.fitted_table(file)
    for _ in range(2):
        prices.measure_contenders([Layer("small", "dense", operator)], 2, 1, file)
        assert [(own.default, bool(own.seconds)) for own in read_records(file)] == [(True, True), (False, True)] * 2
    assert tuple(tomllib.loads(prices.fitted_table(file))["prices"]) == KINDS

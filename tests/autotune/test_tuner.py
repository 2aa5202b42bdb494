"""Measuring, searching and resuming."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import random
import signal
import statistics
import time
from unittest import mock

import c_kernels
import numpy as np
import pytest
from command_line import failure, voxc
from models import Net
from tuning import (
    HOST,
    NEVER,
    BuildersHere,
    background,
    convolution_task,
    layer,
    records_in,
    save_pointwise,
    tasks_of,
    wait_until,
)

import voxc as api
from benchmarks.search import guided_order, random_order, trials_needed
from voxc.autotune import builders, trials
from voxc.autotune.candidate import build_candidate
from voxc.autotune.cost_model import Group, features_of
from voxc.autotune.plot import curve
from voxc.autotune.runner import OUT_OF_TIME, LocalRunner, Machine
from voxc.autotune.search import Search
from voxc.autotune.trials import Trials, sure_gain
from voxc.autotune.tuner import Tuner
from voxc.export import build
from voxc.ir.layers import LayerKernel
from voxc.ir.view import View
from voxc.lower.kernels import build_kernel
from voxc.records.knobs import Space
from voxc.records.lookup import winners
from voxc.schedules.choice import choose


@pytest.fixture
def file(tmp_path):
    return tmp_path / "records.jsonl"


@pytest.fixture
def measuring(file):
    return Trials(BuildersHere(), LocalRunner(file.parent), 2, file)


def then(kernel, template, statement):
    """The real kernel, followed by a statement of C on its arguments."""
    code = build_kernel(kernel, template, HOST)
    reads, writes = kernel.signature
    extra = c_kernels.kernel(", ".join(f"float *{name}" for name in reads | writes), (1, statement))
    joined = dataclasses.replace(code, stages=code.stages + extra.stages)
    return joined, extra.object_code


@contextlib.contextmanager
def sabotaged(statements):
    """Each of these templates runs its statement after its real kernel."""
    objects = build._objects

    def build_sabotaged(kernel, template, target):
        if template not in statements:
            return build_candidate(kernel, template, target)
        code, extra = then(kernel, template, statements[template])
        with (
            mock.patch.object(build, "_objects", lambda program: [*objects(program), extra]),
            mock.patch("voxc.lower.steps.build_kernel", return_value=code),
        ):
            return build_candidate(kernel, template, target)

    with mock.patch.object(trials, "build_candidate", build_sabotaged):
        yield


def others(task, count):
    return [each for each in task.space.sample(50, random.Random(0)) if each != task.space.default][:count]


def test_a_candidate_that_is_wrong_crashes_or_hangs_is_recorded_and_never_wins(measuring, file):
    task = convolution_task(save_pointwise(file.with_name("m.onnx")))
    *bad, good = others(task, 5)
    faults = ["result[7] += 1e-4f", "result[7] = NAN", "*(volatile int *)0 = 1", "for (;;) sleep(1)"]
    with sabotaged(dict(zip(bad, faults))):
        measuring.measure([(task, each) for each in (task.space.default, *bad[:3], good)], NEVER)
        with mock.patch.object(trials, "_LEAST_TIME_LIMIT", 1):
            measuring.measure([(task, bad[3])], NEVER)
    records = records_in(file)
    assert [each.error and each.error.split(":")[0] for each in records] == [
        None,
        "wrong",
        "wrong",
        "crash",
        None,
        "hang",
    ]
    assert [each for each, seconds in task.measured.items() if math.isfinite(seconds)] == [task.space.default, good]
    assert not any(each.error for each in winners(records[1:]))


def test_a_finalist_that_crashes_costs_only_itself(measuring, file):
    task = convolution_task(save_pointwise(file.with_name("m.onnx")))
    bad, good = others(task, 2)
    with sabotaged({bad: "*(volatile int *)0 = 1"}):
        measuring.retime(task, [bad, good], NEVER)
    assert [(bool(each.error), bool(each.gain)) for each in records_in(file)] == [(True, False), *[(False, True)] * 2]


def test_norm_terms_and_the_gaps_of_a_slice_are_checked(measuring, file):
    net = Net()
    x = net.conv(net.input((2, 16, 2, 3, 4)), 16, 1)
    model = net.model(net.conv(net.InstanceNormalization(x, net.normal(16), net.normal(16)), 16, 1))
    kernel = next(task.kernel for task in tasks_of(model) if task.kernel.norm)
    wider = View.channels_last((2, 24, *kernel.result.shape[2:]), "float32")
    kernel = dataclasses.replace(kernel, result=dataclasses.replace(wider, shape=kernel.result.shape))
    task = dataclasses.replace(tasks_of(model)[0], space=Space(kernel, HOST))
    bad = others(task, 2)
    with sabotaged(dict(zip(bad, ["factor[3] *= 1.001f", "result[20] = 0"]))):
        measuring.measure([(task, each) for each in (task.space.default, *bad)], NEVER)
    assert [(each.error or "")[:5] for each in records_in(file)] == ["", "wrong", "wrong"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        'operator="conv3d_weight"\ninput=[1,16,4,4,4]\nweight_size=[16,16,1,3,3]\ngrad_output=[1,16,4,2,2]',
        'operator="conv_transpose3d"\ndtype="bfloat16"\ninput=[1,8,2,2,2]\nweight=[8,8,2,2,2]\nstride=2',
        'operator="conv3d"\ndtype="int32"\ninput=[1,8,2,2,4]\nweight=[8,8,1,1,2]',
    ],
    ids=["gradient", "bfloat16", "int32"],
)
def test_operator_files_are_measured(measuring, file, text):
    file.with_suffix(".toml").write_text(text)
    task = max(tasks_of(file.with_suffix(".toml")), key=lambda task: task.summary.flops)
    measuring.measure([(task, each) for each in (task.space.default, *others(task, 1))], NEVER)
    assert [each.error for each in records_in(file)] == [None, None]


@pytest.mark.filterwarnings("error")
def test_layers_are_measured_and_their_records_apply(measuring, file):
    net = Net(20)
    q, k, v, grid = (net.input(shape) for shape in ((6, 40, 8), (6, 8, 50), (6, 50, 8), (1, 6, 40, 2)))
    masks = np.tile(net.normal(2, 40, 50), (3, 1, 1))  # they repeat, so an index picks them
    scores = net.Where(net.input(np.ones((40, 50), bool)), net.Add(net.MatMul(q, k), masks), np.float32(-1e4))
    attended = net.MatMul(net.Softmax(scores), v)
    product = net.Softmax(net.Relu(net.MatMul(attended, k)))
    model = net.model(net.GridSample(net.Unsqueeze(product, [0]), grid))
    tasks = [task for task in tasks_of(model) if isinstance(task.kernel, LayerKernel)]
    assert [task.space.default.name for task in tasks] == ["attention", "matmul", "rows", "grid_sample"]
    assert tasks[0].kernel.operator.listed

    tried = {task: task.search.propose(1, {task.space.default: 1}, [])[0] for task in tasks}
    measuring.measure([(task, each) for task in tasks for each in (task.space.default, tried[task])], NEVER)
    records = records_in(file)
    assert [own.error for own in records] == [None] * 8
    assert [own.kernel for own in records[::2]] == [task.kernel for task in tasks]
    file.write_bytes(b"".join(dataclasses.replace(own, gain=2).line() for own in records[1::2]))
    module = api.compile(model, records=file)
    applied = [(own["template"], own["knobs"]) for own in module._manifest["kernels"] if own["tuned"]]
    assert applied == [(own.name, own.knobs) for own in tried.values()]
    untuned = api.compile(model, records="none")
    np.testing.assert_allclose(module(*net.feeds.values()), untuned(*net.feeds.values()), atol=1e-5)


def test_weights_are_cold_only_where_the_network_overflows_the_cache(measuring, file):
    net = Net()
    model = net.model(net.conv(net.conv(net.input((1, 128, 1, 2, 2)), 128, 1), 128, 1))
    assert not any(task.swept_bytes for task in tasks_of(model))
    tasks = tasks_of(model, dataclasses.replace(HOST, l3_bytes=100_000))
    assert [bool(task.swept_bytes) for task in tasks] == [bool(task.kernel.weights) for task in tasks]
    large = net.model(net.conv(net.conv(net.input((1, 128, 4, 8, 8)), 128, 1), 128, 1))
    assert not any(task.swept_bytes for task in tasks_of(large, dataclasses.replace(HOST, l3_bytes=100_000)))
    task = next(task for task in tasks if task.swept_bytes)
    measuring.measure([(task, task.space.default)], NEVER)
    assert [each.cold for each in records_in(file)] == [True]


def test_a_worker_that_fails_costs_only_its_candidate(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError")  # which TVM would spend seconds on
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(builders, "default_threads", lambda: 1)
    with contextlib.closing(builders.Builders(tmp_path)) as pool:
        results = pool.build([functools.partial(int, "x"), functools.partial(os._exit, 1), tuple], NEVER)
        assert [str(result)[:17] for result in results] == ["build: ValueError", "build: the compil", "()"]
        assert pool.build([signal.pause, tuple], time.monotonic() + 0.2) == [OUT_OF_TIME] * 2


class Simulation:
    """Builds nothing, and takes each time from a formula, on a clock of its own."""

    width, machine, now = 1, Machine("simulated", 2, "", frozenset()), 0.0

    def __init__(self, seconds):
        self.seconds = seconds

    def build(self, builds, deadline):
        return [trials.Package({"arguments": each.args}, {}, None, 1.0) for each in builds]

    def run(self, jobs, deadline):
        for number, job in enumerate(jobs):
            self.now += 1
            times = [[self.seconds(*each.manifest["arguments"][:2])] * job.rounds for each in job.candidates]
            yield number, times if self.now <= deadline else [OUT_OF_TIME] * len(times)

    def tune(self, model, file, most, deadline=NEVER):
        tuner = Tuner(tasks_of(model), Trials(self, self, 2, file), records_in(file))
        with mock.patch("voxc.autotune.tuner.time", mock.Mock(monotonic=lambda: self.now)):
            tuner.run(most, deadline)
        return tuner.tasks


def misjudged(kernel, template):
    """The estimate, but for a cost of the default's template that it knows nothing of."""
    cycles = template.cycles(kernel, HOST) or 100
    return cycles * 1e-9 * (2.5 if type(template) is type(choose(kernel, HOST, "auto")) else 1)


def two_layers():
    net = Net()
    return net.model(net.conv(net.conv(net.input((1, 32, 8, 8, 8)), 32), 16, 1))


def test_a_batch_tries_knobs_at_new_values():
    task = max(tasks_of(two_layers()), key=lambda task: task.summary.flops)
    measured = {each: each.cycles(task.kernel, HOST) for each in task.space.defaults}
    for _ in range(3):
        known = {(each.name, *knob) for each in measured for knob in each.knobs.items()}
        batch = task.search.propose(8, measured, [])
        assert all(any((each.name, *knob) not in known for knob in each.knobs.items()) for each in batch[:2])
        measured |= {each: each.cycles(task.kernel, HOST) for each in batch}


def test_trials_go_where_the_time_is_and_defaults_come_first(file):
    tasks = Simulation(misjudged).tune(two_layers(), file, 40)
    assert [each.default for each in records_in(file)[: len(tasks) + 1]] == [True] * len(tasks) + [False]
    heavy = max(tasks, key=lambda task: task.summary.flops)
    assert (sum(task.trials for task in tasks), heavy.trials >= 32) == (40, True)
    template, default_seconds, tuned_seconds = heavy.verdict()
    assert tuned_seconds == pytest.approx(misjudged(heavy.kernel, template), rel=1e-3) == heavy.best_seconds
    assert tuned_seconds < default_seconds
    totals = curve(tasks, file)
    assert (len(totals), totals) == (41, sorted(totals, reverse=True))

    before = file.read_bytes()
    Simulation(misjudged).tune(two_layers(), file, 40)
    assert file.read_bytes() == before


def test_a_machine_that_slows_down_does_not_slow_the_later_trials(file):
    simulation = Simulation(lambda kernel, template: misjudged(kernel, template) * simulation.now)
    heavy = max(simulation.tune(two_layers(), file, 16), key=lambda task: task.summary.flops)
    drifts = [seconds / misjudged(heavy.kernel, template) for template, seconds in heavy.measured.items()]
    assert heavy.trials >= 8
    assert drifts == pytest.approx([drifts[0]] * len(drifts), rel=2e-3)


def test_a_time_limit_leaves_room_for_the_finals(file):
    simulation = Simulation(misjudged)
    simulation.tune(two_layers(), file, NEVER, 40)
    assert 30 < simulation.now <= 41
    assert records_in(file)[-1].gain


def test_a_small_space_runs_out(file):
    net = Net()
    (task,) = Simulation(misjudged).tune(net.model(net.Relu(net.input((1, 1, 2, 2, 99)))), file, NEVER)
    assert task.closed
    assert 1 < len(task.measured) == sum(not each.gain for each in records_in(file))


def test_a_gain_must_hold_in_most_rounds():
    assert sure_gain([1.0] * 5, [0.8] * 5) == pytest.approx(1.25)
    assert sure_gain([1.0] * 5, [0.5, 1, 1, 1, 1]) == 1
    assert sure_gain([1.0, 2, 2, 2, 2], [1.0] * 5) == 1


def table(channels, count=150):
    space = convolution_task(layer(channels, size=(8, 12, 12))[0]).space
    drawn = space.sample(count, random.Random(0))
    features = [features_of(each, space.kernel, HOST) for each in drawn]
    return Group(
        features, [each.cycles(space.kernel, HOST) * (1 + 9 * (each.knobs.get("vectors") != 3)) for each in drawn]
    )


def test_the_model_learns_what_the_estimate_misses_from_other_shapes():
    own, other = table(32), table(48)

    def median(order):
        return statistics.median(trials_needed(own, order(seed)) for seed in range(5))

    learnt = median(lambda seed: guided_order(own, seed, [other]))
    assert 2 * learnt <= median(lambda seed: random_order(own, seed))
    assert learnt < median(lambda seed: guided_order(own, seed, learns=False))


def test_proposals_are_new_legal_and_cover_the_templates():
    space = convolution_task(layer(32)[0]).space
    proposed = Search(space, 0).propose(8, {space.default: 1.0}, [])
    assert len({space.default, *proposed}) == 9
    assert all(each.is_legal(space.kernel, HOST) for each in proposed)
    assert {type(each) for each in (space.default, *proposed)} == set(space.choices)


def test_a_killed_run_resumes_with_every_record(tmp_path, file, monkeypatch):
    model, picture = save_pointwise(tmp_path / "m.onnx"), tmp_path / "curve.svg"
    with background(tmp_path, "-m", "voxc", "tune", model, "-o", file, "--trials", 1000) as process:
        wait_until(lambda: len(records_in(file)) >= 3 or process.poll() is not None)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    before, done = file.read_bytes(), sum(not each.default for each in records_in(file))

    monkeypatch.setattr(builders, "Builders", BuildersHere)
    printed = voxc("tune", model, "-o", file, "--trials", done + 1, "--plot", picture).out
    assert file.read_bytes().startswith(before)
    tried = [(each.kernel, each.choice) for each in records_in(file) if not (each.gain or each.default)]
    assert len(set(tried)) == len(tried) == done + 1
    assert printed.splitlines()[-2].split()[:2] == ["total", str(done + 1)]
    assert "<svg" in picture.read_text()
    assert api.compile(model, records=file)(np.ones((1, 16, 2, 4, 8), np.float32)).shape == (1, 16, 2, 4, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.onnx -o m.onnx", "holds no tuning records"),
        ("m.onnx -o none/r.jsonl", "cannot write"),
        ("m.onnx -o .", "not a regular file"),
        ("none.onnx -o r.jsonl", "does not exist"),
        ("m.onnx -o r.jsonl --time-limit 0", "positive number"),
        ("m.onnx -o r.jsonl --time-limit nan", "positive number"),
        ("m.onnx -o r.jsonl --plot m.onnx", ".png"),
        ("m.onnx -o r.jsonl --plot none/p.png", "cannot write"),
        ("m.onnx -o r.jsonl --key k", "go together"),
        ("m.onnx -o r.jsonl --key k --tracker 9190", "HOST:PORT"),
        ("m.onnx -o r.jsonl --target future.toml", "cannot run code for future"),
    ],
)
def test_bad_arguments_leave_no_file(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(builders, "Builders", BuildersHere)
    before = save_pointwise(tmp_path / "m.onnx").read_bytes()
    facts = dataclasses.asdict(HOST) | {"features": ["avx9000"]}
    (tmp_path / "future.toml").write_text(
        "".join(
            f"{key} = {json.dumps(facts[key])}\n"
            for key in facts
            if key not in ("name", "prices", "bfloat16_dot", "in_bfloat16")
        )
    )
    assert message in failure("tune", *arguments.split())
    assert (sorted(os.listdir()), (tmp_path / "m.onnx").read_bytes()) == (["future.toml", "m.onnx"], before)

"""The benchmarks for GPUs, on the emulator and on tiny shapes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cuda_cases import GPU, emulated
from torch import nn
from typer.testing import CliRunner

from benchmarks import networks
from benchmarks.cuda import __main__ as commands
from benchmarks.cuda import runner, worker
from benchmarks.cuda.bundle import write_bundle
from benchmarks.cuda.cases import layer_cases, network_cases
from benchmarks.cuda.counts import count
from benchmarks.cuda.jobs import Job
from benchmarks.cuda.models import exported
from benchmarks.cuda.subjects import Subject
from benchmarks.cuda.tables import report
from benchmarks.layer_file import Layer, operator_of
from voxc.records.file import read_records
from voxc.records.knobs import Space
from voxc_runtime import ArgumentError

UP = {"channels": [16, 16], "size": [2, 3, 4], "kernel": 2, "stride": 2, "transposed": True}


def tiny():
    return networks.instance_block(16, 16)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    with emulated(), pytest.MonkeyPatch.context() as patch:
        patch.setitem(networks.NETWORKS, "tiny", (tiny, (1, 16, 3, 4, 5)))
        cases = [*network_cases(["tiny"], GPU, ["float32", "float16"], folder)]
        cases += layer_cases([Layer("up", "small", operator_of(UP))], GPU, ["bfloat16"], 2, folder)
    return cases, folder


def rows(text):
    header, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if "|" in line)
    return [dict(zip(header, line)) for line in lines]


@pytest.fixture
def command(built, monkeypatch):
    """Runs `networks` or `layers` on some of the cases, with the worker in this process."""

    def invoke(name, words, *options):
        def copied(*arguments):
            for file in built[1].iterdir():
                (arguments[-1] / file.name).symlink_to(file)
            return runner.chosen_cases(built[0], words)

        def work(arguments, **_):
            worker.work(Path(arguments[-2]), *json.loads(arguments[-1]))

        monkeypatch.setattr(commands, f"{name[:-1]}_cases", copied)
        monkeypatch.setattr(runner, "subprocess", type("InProcess", (), {"run": work, "TimeoutExpired": TimeoutError}))
        with torch.backends.cudnn.flags(enabled=True):
            return CliRunner().invoke(commands.app, [name, "--target", GPU.name, "--rounds", "1", *options])

    return invoke


def test_the_bundle_checks_times_and_writes_records_with_no_compiler(built, tmp_path):
    bundle, records = tmp_path / "bundle.pyz", tmp_path / "records.jsonl"
    write_bundle(*built, bundle)
    for lacking in ("tvm", "voxc", "ml_dtypes", "onnx"):
        (tmp_path / f"{lacking}.py").write_text("raise ImportError")
    ended = subprocess.run(
        [sys.executable, bundle.name, "-o", records, "--rounds", "2", "--no-compile"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert ended.stdout.startswith("THESE ARE NO GPU'S TIMES") and "lacks" not in ended.stdout
    assert [row["pass"] for row in rows(ended.stdout)] == ["network", "network", "forward", "input", "weight"]
    assert all(0 < float(row["error"]) <= float(row["limit"]) < 0.01 for row in rows(ended.stdout))
    measured = [record for record in read_records(records) if record.kernel.flops]
    assert [record.default for record in measured] == [True, False] * 3
    for record in measured:
        assert record.seconds and record.processor == "the emulator" and record.kernel.source.dtype == "bfloat16"
        assert Space(record.kernel, GPU).validated(record).name in ("tensor", "gradient_tensor")


def test_a_peer_that_fails_is_named_and_the_rest_is_kept(command, monkeypatch):
    def without_triton(*arguments, **options):
        raise RuntimeError("no Triton")

    monkeypatch.setattr(torch, "compile", without_triton)
    ended = command("networks", ["tiny", "float16"])
    assert ended.exit_code == 0, ended.output
    (row,) = rows(ended.stdout)
    assert float(row["PyTorch"]) > 0 and not row["compiled"]
    assert "tiny network float16 lacks float16, compiled: RuntimeError: no Triton" in ended.stdout


def test_a_wrong_result_is_not_timed(command, monkeypatch, tmp_path):
    in_pytorch = Subject.in_pytorch

    def a_little_larger(*arguments):
        return lambda: 1.02 * in_pytorch(*arguments)()

    monkeypatch.setattr(Subject, "in_pytorch", a_little_larger)
    ended = command("layers", ["forward"], "--no-compile", "-o", str(tmp_path / "records.jsonl"))
    assert ended.exit_code == 1
    (row,) = rows(ended.stdout)
    assert row["template"].startswith("WRONG") and "best" not in row
    assert [bool(record.error and not record.seconds) for record in read_records(tmp_path / "records.jsonl")] == [
        True
    ] * 2


def test_the_ratios_are_to_the_same_precision_and_to_the_fastest_peer():
    cases = [{"name": "n", "pass": "network", "precision": each, "records": []} for each in ("float32", "float16")]
    ours = [{"errors": [1e-6], "limit": 1e-4, "seconds": [[[seconds] * 3]]} for seconds in (4, 1)]
    peers = {Job(0, "float32"): 16, Job(0, "float32", True): 12, Job(0, "TF32"): 2, Job(1, "float16", True): 3}
    outcomes = {Job(0, "voxc"): ours[0], Job(1, "voxc"): ours[1]} | {job: {"seconds": x} for job, x in peers.items()}
    table = rows(report(cases, outcomes, "a GPU"))
    assert [(row["to PyTorch"], row["to the fastest"]) for row in table] == [("3.00", "0.50"), ("3.00", "2.00")]


def test_words_choose_a_part_of_a_bundle(built):
    chosen = runner.chosen_cases(built[0], ["networks", "up", "float16", "bfloat16", "network", "input"])
    assert [(case["name"], case["precision"]) for case in chosen] == [("tiny", "float16"), ("up", "bfloat16")]
    for words in (["up", "float16"], ["tiny", "half"]):
        with pytest.raises(ArgumentError, match="choose among"):
            runner.chosen_cases(built[0], words)


def test_counts_weigh_kernels_by_their_multiply_adds():
    network = nn.Sequential(nn.InstanceNorm3d(2), nn.Conv3d(2, 32, 3, padding=1), networks.instance_block(32, 32))
    graph = exported(*networks.seeded(lambda: network, (1, 2, 8, 8, 8)))
    assert count(graph, GPU, "float16") == (pytest.approx(32 / 34), 1)  # the stem, and the norm of the input

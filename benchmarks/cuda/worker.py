"""The process that checks and times. A fault ends CUDA for a process, so the runner then starts another."""

import functools
import json
import math
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import voxc_runtime
from voxc_runtime._cuda.arrays import borrow
from voxc_runtime._measuring.accuracy import OPERATOR_LIMIT, network_limit

from .clock import as_graph, hold_gpu, seconds_of
from .jobs import CASES, NETWORK, TF32, VOXC, Job, Outcome, jobs_of, label
from .subjects import Subject

_TIMES_PYTORCHS_ERROR = 1.5  # the limit in 16 bits
_BROKEN = 0.25  # an error that no rounding explains
_PLANAR, _CHANNELS_LAST = torch.contiguous_format, torch.channels_last_3d


def measure_voxc(subject: Subject, rounds: int) -> Outcome:
    """The module has an output for each candidate. Its times are by candidate, kernel and round."""
    case, on_gpu = subject.case, subject.device == "cuda"
    module = voxc_runtime.load(subject.folder / case["file"])
    native: Any = module._load()
    tensors, arrays = [], list[Any]()
    for port in (*module._inputs, *module._outputs):
        size = port.dtype.itemsize
        dtype = getattr(torch, case["precision"] if size == 2 else "float32")
        strides = [stride // size for stride in port.strides]
        tensor = torch.empty_strided(port.shape, strides, dtype=dtype, device=subject.device)
        tensors.append(tensor.copy_(subject.inputs[port.name]) if port in module._inputs else tensor)
        as_port = tensor.view(getattr(torch, port.dtype.name))
        arrays.append(borrow(as_port, port.name, 0).as_port(port) if on_gpu else as_port.numpy())
    native.calls.uploads_outputs = True

    def call() -> torch.Tensor:
        native.calls.run(native, arrays, handle=torch.cuda.current_stream().cuda_stream if on_gpu else 0)
        return tensors[-1]

    outputs = tensors[len(module._inputs) :]
    replay = as_graph(call, subject.device) if case["pass"] == NETWORK else call
    for tensor in outputs:  # so that it is the replay that is checked
        tensor.fill_(math.nan)
    replay()
    errors, limit = [subject.error(tensor) for tensor in outputs], _limit(subject)
    if max(errors) > limit:
        return {"errors": errors, "limit": limit}
    if case["pass"] == NETWORK:
        seconds = [[[seconds_of(replay, subject.device) for _ in range(rounds)]]]
    else:
        steps = module._manifest["kernels"]
        stamps = np.zeros((rounds, len(steps) + 1))
        for of_round in stamps:
            if on_gpu:
                hold_gpu(doublings=len(steps) // 32)
            native.run(arrays, 1, of_round)
        seconds = _by_candidate(steps, np.diff(stamps).T)
    return {"errors": errors, "limit": limit, "seconds": seconds}


def _by_candidate(steps: Sequence[Any], times: Any) -> list[list[list[float]]]:
    """A kernel's time includes the packing of its weights."""
    seconds: dict[str, list[list[float]]] = {}
    pending = 0
    for step, of_step in zip(steps, times, strict=True):
        total = pending + of_step
        if step["operator"] == "pack weights":
            pending = total
        else:
            seconds.setdefault(step["name"], []).append(total.tolist())
            pending = 0
    return list(seconds.values())


def _limit(subject: Subject) -> float:
    precision = subject.case["precision"]
    _set_up(precision)
    error = subject.error(subject.in_pytorch(precision, _usual_layout(precision))())
    if error > _BROKEN:
        raise ValueError(f"PyTorch's own error in {precision} is {error:.1e}, so there is no limit to check against")
    if precision != "float32":
        return _TIMES_PYTORCHS_ERROR * error
    return max(network_limit("float32") if subject.case["pass"] == NETWORK else OPERATOR_LIMIT, error)


def measure_peer(subject: Subject, side: str, compiled: bool, rounds: int) -> Outcome:
    _set_up(side)
    timings = []
    for layout in [_usual_layout(side)] if compiled else [_PLANAR, _CHANNELS_LAST]:
        try:
            call = subject.in_pytorch("float32" if side == TF32 else side, layout, compiled)
            call()
        except Exception as error:
            if not compiled:
                raise
            return _cause(error)  # a machine may lack Triton, which needs no new process
        call = as_graph(call, subject.device)
        if (deviation := subject.error(call())) > _BROKEN:
            return f"its error is {deviation:.1e}"
        timings.append((statistics.median(seconds_of(call, subject.device) for _ in range(rounds)), deviation))
    return dict(zip(("seconds", "error"), min(timings)))


def _usual_layout(side: str) -> torch.memory_format:
    """cuDNN's kernels for tensor cores are channels-last."""
    return _PLANAR if side == "float32" else _CHANNELS_LAST


def _set_up(side: str) -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = side == TF32


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: " + " ".join(str(error).split())[:200]


@torch.no_grad()
def work(folder: Path, device: str, rounds: int, compiles: bool) -> None:
    """Does the jobs that have no outcome yet, and stops at the first that fails."""
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: this PyTorch cannot use the GPU; install one that is built for CUDA")
    cases = json.loads((folder / CASES).read_text())
    subject_of = functools.lru_cache(1)(lambda number: Subject(cases[number], folder, device))

    def outcome_of(job: Job) -> Outcome:
        subject = subject_of(job.case)
        return measure_voxc(subject, rounds) if job.side == VOXC else measure_peer(subject, *job[1:], rounds)

    for job in jobs_of(cases, compiles):
        if job.file(folder).exists():
            continue
        print(f"{label(cases[job.case])}: {job.side}{', compiled' * job.compiled}", file=sys.stderr, flush=True)
        job.write(folder, "it crashed, or ran out of time")
        try:
            job.write(folder, outcome_of(job))
        except Exception as error:
            job.write(folder, _cause(error))
            return


if __name__ == "__main__":
    work(Path(sys.argv[1]), *json.loads(sys.argv[2]))

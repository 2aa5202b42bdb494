"""Checks a bundle's modules against float64, times them beside cuDNN, and writes tuning records.

It is the bundle's `__main__`, and needs only NumPy and PyTorch.
"""

import argparse
import functools
import json
import math
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import voxc_runtime
from voxc_runtime._cuda.arrays import borrow

CASES, MODULES = "cases.json", "modules.tar.xz"
Case = dict[str, Any]

_LIMIT = 2e-5
_PERIOD = 4099  # of the weights, so that a module compresses
_HEAD_START = 2_000_000  # cycles for which the GPU waits, so that no time includes the processor's launches


def periodic_weights(shape: Sequence[int]) -> Any:
    drawn = np.random.default_rng(0).standard_normal(_PERIOD) / math.sqrt(math.prod(shape[1:]))
    return np.resize(drawn.astype("float32"), shape)


def measure(case: Case, folder: Path, rounds: int) -> dict[str, Any]:
    """Without a GPU, only a module that was built for the tests' emulator loads. Its peer is then the processor."""
    import torch

    module = voxc_runtime.load(folder / case["file"])
    native, on_gpu = module._load(), torch.cuda.is_available()
    torch.manual_seed(0)
    torch.set_default_device("cuda" if on_gpu else "cpu")
    tensors = {name: torch.randn(shape) for name, shape in case["shapes"].items()}
    tensors["w"] = torch.tensor(periodic_weights(case["shapes"]["w"]))
    torch.backends.cudnn.benchmark = False
    reference = _pytorch(case, **{name: tensor.double() for name, tensor in tensors.items()})

    def error(result: Any) -> float:
        return float(((result - reference).abs().max() / reference.abs().max()).nan_to_num(math.inf))

    ports, arrays = [*module._inputs, *module._outputs], {}
    for port in ports:
        blank = torch.empty_strided(port.shape, [step // 4 for step in port.strides]).fill_(math.nan)
        arrays[port.name] = blank.copy_(tensors[port.name]) if port.name in tensors else blank
    given = {name: array if on_gpu else array.numpy() for name, array in arrays.items()}
    module.run(*({port.name: given[port.name] for port in own} for own in (module._inputs, module._outputs)))
    errors = [error(arrays[port.name]) for port in module._outputs]

    borrowed: list[Any] = [
        borrow(given[port.name], port, port.name, 0) if on_gpu else given[port.name] for port in ports
    ]
    steps, stamps, times = module._manifest["kernels"], np.zeros(len(module._manifest["kernels"]) + 1), []
    for _ in range(rounds):
        if on_gpu:
            torch.cuda._sleep(_HEAD_START)  # type: ignore[no-untyped-call]
        native.run(borrowed, 1, stamps)
        times.append(np.diff(stamps))

    # For each candidate and kernel, its time in each round, with that of packing its weights.
    seconds: list[list[list[float]]] = [[] for _ in errors]
    pending = np.zeros(rounds)
    for step, own in zip(steps, np.transpose(times)):
        pending = pending + own
        if step["operator"] != "pack weights":
            seconds[int(step["name"])].append(pending.tolist())
            pending = np.zeros(rounds)

    peers, torch.backends.cudnn.benchmark = {}, True
    for name, allowed in (("float32", False), ("tf32", True)):
        torch.backends.cudnn.allow_tf32 = allowed
        layouts = (torch.contiguous_format, torch.channels_last_3d)
        laid_out = [{key: tensor.contiguous(memory_format=own) for key, tensor in tensors.items()} for own in layouts]
        calls = [functools.partial(_pytorch, case, **own) for own in laid_out]
        peers[name] = min((_time(call, rounds, on_gpu), error(call())) for call in calls)
    return {"gpu": native.device.name, "errors": errors, "seconds": seconds, "peers": peers}  # type: ignore[attr-defined]


def _pytorch(case: Case, x: Any, w: Any, dy: Any) -> Any:
    import torch

    own = case["operator"]
    settings = (own["stride"], own["before"], own["dilation"], case["transposed"], (0, 0, 0), own["groups"])
    if case["pass"] == "forward":
        return torch.ops.aten.convolution(x, w, None, *settings)
    wanted = [case["pass"] == "input", case["pass"] == "weight", False]
    return torch.ops.aten.convolution_backward(dy, x, w, None, *settings, wanted)[wanted.index(True)]


def _time(call: Callable[[], Any], rounds: int, on_gpu: bool) -> float:
    import torch

    def once() -> float:
        if not on_gpu:
            began = time.perf_counter()
            call()
            return time.perf_counter() - began
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        torch.cuda._sleep(_HEAD_START)  # type: ignore[no-untyped-call]
        start.record()
        call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    once()  # cuDNN searches its algorithms
    return statistics.median(once() for _ in range(rounds))


def records_of(case: Case, result: dict[str, Any]) -> list[dict[str, Any]]:
    """Each kernel's default comes first. A gain holds in three rounds of every four."""
    records: dict[str, dict[str, Any]] = {}  # a kernel with few choices repeats them
    for entries, times, error in zip(case["records"], result["seconds"], result["errors"], strict=True):
        for entry, own, default in zip(entries, times, result["seconds"][0], strict=True):
            gain = float(np.quantile(np.divide(default, own), 0.25))
            found = {"seconds": float(f"{statistics.median(own):.4g}"), "gain": round(gain, 3)}
            wrong = {"error": f"wrong: its error is {error:.1e}"}
            outcome = found if error <= _limit(result) else wrong
            records.setdefault(json.dumps(entry), {**entry, "processor": result["gpu"], **outcome})
    return list(records.values())


def _limit(result: dict[str, Any]) -> float:
    return float(max(_LIMIT, result["peers"]["float32"][1]))


def _row(case: Case, result: dict[str, Any]) -> tuple[str, float | None]:
    """With the ratio to cuDNN, unless a candidate is wrong."""
    if (worst := max(result["errors"])) > _limit(result):
        return f"WRONG: errors {', '.join(f'{error:.1e}' for error in result['errors'])}", None
    medians = np.median(result["seconds"], axis=2)
    default, best, cudnn, tf32 = medians[0].sum(), medians.min(0).sum(), *(own[0] for own in result["peers"].values())
    template = case["records"][medians.sum(1).argmin()][-1]["template"]
    times = " | ".join(f"{1e6 * seconds:.1f}" for seconds in (default, best, cudnn, tf32))
    return f"{template} | {times} | {cudnn / best:.2f} | {worst:.1e}", cudnn / best


def _results(folder: Path, numbers: list[int], rounds: int, deadline: float) -> dict[int, Any]:
    """A fault ends CUDA for its process, so a new worker takes the cases after it."""
    while numbers and (left := deadline - time.monotonic()) > 0:
        command = [sys.executable, sys.argv[0], "--rounds", str(rounds), "--worker", str(folder), *map(str, numbers)]
        try:
            said = subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=left).stderr
        except subprocess.TimeoutExpired:
            break
        numbers = [number for number in numbers if not (folder / f"{number}.json").exists()]
        if numbers:
            (folder / f"{numbers.pop(0)}.json").write_text(json.dumps(said.strip().rpartition("\n")[2] or "a crash"))
    return {int(file.stem): json.loads(file.read_text()) for file in folder.glob("*.json")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these layers, groups or passes")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("cuda-records.jsonl"), help="records are appended here"
    )
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--time-limit", type=float, default=450, help="seconds; what is left by then is not run")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options, bundle = parser.parse_args(), zipfile.ZipFile(sys.argv[0])
    cases, deadline = json.loads(bundle.read(CASES)), time.monotonic() + options.time_limit
    if options.worker:
        for number in options.names:
            try:
                result = measure(cases[int(number)], options.worker, options.rounds)
            except voxc_runtime.VoxcError as error:
                sys.exit(str(error))
            (options.worker / f"{number}.json").write_text(json.dumps(result))
        return 0

    labels = [{case["name"], case["group"], case["pass"]} for case in cases]
    if options.rounds < 1 or set(options.names) - set().union(*labels):
        parser.error(f"give at least one round, and names among {', '.join(sorted(set().union(*labels)))}")
    numbers = [number for number, own in enumerate(labels) if not options.names or own & {*options.names}]
    with options.output.open("a", encoding="utf-8") as records, tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=bundle.open(MODULES), mode="r|xz") as modules:
            modules.extractall(folder, filter="data")
        try:
            voxc_runtime.load(Path(folder, cases[numbers[0]]["file"]))
        except voxc_runtime.VoxcError as error:
            sys.exit(f"error: {error}")
        results = _results(Path(folder), numbers, options.rounds, deadline)
        ratios: dict[Any, list[Any]] = {}
        print("| layer | pass | template | default, us | best, us | cuDNN, us | with TF32, us | ratio | error |")
        print("|---" * 9 + "|")
        for number in numbers:
            case, result = cases[number], results.get(number, "out of time")
            text, ratio = (f"FAILED: {result}", None) if isinstance(result, str) else _row(case, result)
            print(f"| {case['name']} | {case['pass']} | {text} |")
            ratios.setdefault(f"{case['group']} {case['pass']}", []).append(ratio)
            if not isinstance(result, str):
                records.writelines(json.dumps(own, separators=(",", ":")) + "\n" for own in records_of(case, result))
    for label, own in ratios.items():
        print(f"\n{label}: " + (f"{statistics.geometric_mean(own):.2f}x cuDNN" if all(own) else "incomplete"), end="")
    print("\non", *{result["gpu"] for result in results.values() if not isinstance(result, str)})
    return 0 if all(map(all, ratios.values())) else 1


if __name__ == "__main__":
    sys.exit(main())

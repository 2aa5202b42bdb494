"""Times between CUDA events. The GPU waits while the processor queues the work, so no time includes a launch."""

import time
from collections.abc import Callable
from typing import Any

import torch

_HEAD_START = 4_000_000  # cycles, or about 2 ms
_WARM_UPS = 3  # cuDNN searches its algorithms, and nothing may be set up during a capture
_cuda: Any = torch.cuda  # much of it has no types


def hold_gpu(doublings: int = 0) -> None:
    _cuda._sleep(_HEAD_START << doublings)


def seconds_of(call: Callable[[], object], device: str) -> float:
    """On a GPU, the call must only queue its work, on the current stream."""
    if device == "cpu":
        began = time.perf_counter()
        call()
        return time.perf_counter() - began
    for doublings in range(8):
        start, end = (_cuda.Event(enable_timing=True) for _ in range(2))
        hold_gpu(doublings)
        start.record()
        call()
        end.record()
        was_queued_in_time = not start.query()
        end.synchronize()
        if was_queued_in_time:
            return float(start.elapsed_time(end)) / 1000
    raise RuntimeError("the call waits for the GPU, so its launches cannot be left out of its time")


def as_graph(call: Callable[[], torch.Tensor], device: str) -> Callable[[], torch.Tensor]:
    if device == "cpu":
        return call
    stream, graph = _cuda.Stream(), _cuda.CUDAGraph()
    stream.wait_stream(_cuda.current_stream())
    with _cuda.stream(stream):
        for _ in range(_WARM_UPS):
            call()
    with _cuda.graph(graph, stream=stream):
        result = call()

    def replay(owner_of_inputs: object = call) -> torch.Tensor:
        graph.replay()
        return result

    return replay

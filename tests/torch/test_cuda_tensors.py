"""`voxc.ops` and `torch.compile` on CUDA tensors.

A test with the fixture `gpu` runs on a GPU, and on the emulator. There tensors on the CPU stand in for CUDA's, the
CPU's autocast for the GPU's, and `gpu_of` and `stream_of` are replaced.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from cuda_cases import emulated_machine, tally
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

import voxc
from voxc.ops import _cuda_tensors
from voxc.torch import _backend
from voxc.torch._halves import for_tracing, precision_of, result_dtypes
from voxc.torch._on_gpu import gpu_of_graph, why_not_on_gpu
from voxc_runtime import ArgumentError

STREAM = 4096
on_hardware = pytest.mark.skipif(not torch.cuda.is_available(), reason="hardware: needs a GPU, and PyTorch with CUDA")


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=on_hardware)])
def gpu(request, monkeypatch):
    """Its `only_queuing` holds a block to one stream that is not the default, with no copy and no wait."""
    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        if request.param == "gpu":
            yield SimpleNamespace(type="cuda", only_queuing=_only_queuing_on_hardware)
            return
        monkeypatch.setattr(_cuda_tensors, "gpu_of", lambda device: 1)
        monkeypatch.setattr(_cuda_tensors, "stream_of", lambda device: STREAM)
        with emulated_machine(EMULATED_HOST_MEMORY=1):
            yield SimpleNamespace(type="cpu", only_queuing=_only_queuing_on_the_emulator)


@contextlib.contextmanager
def _only_queuing_on_the_emulator():
    with emulated_machine(EMULATED_STREAM=STREAM), tally() as counts:
        yield
    assert counts.launches and not (counts.waits or counts.allocations or counts.uploads or counts.downloads)


@contextlib.contextmanager
def _only_queuing_on_hardware():
    """A capture fails at any wait, and its replay does only the work that went to its stream."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        yield
    graph.replay()


def assert_near(ours, theirs, limit=2e-5):
    assert (ours.dtype, ours.device, ours.shape) == (theirs.dtype, theirs.device, theirs.shape)
    assert (ours.double() - theirs.double()).abs().max() <= limit * theirs.abs().max()


def test_a_convolution_and_its_gradients_only_queue_their_work(gpu):
    x, w, dy = (torch.randn(shape, device=gpu.type) for shape in [(1, 2, 3, 4, 5), (3, 2, 3, 3, 3), (1, 3, 3, 4, 5)])

    def all_three(dw):
        assert voxc.ops.conv3d_weight(x, w.shape, dy, padding=1, scale=0.5, out=dw, accumulate=True) is dw
        return voxc.ops.conv3d(x, w, padding=1), voxc.ops.conv3d_input(x.shape, w, dy, padding=1)

    all_three(torch.zeros_like(w))
    dw = torch.ones_like(w)
    with gpu.only_queuing():
        y, dx = all_three(dw)
    assert_near(y, functional.conv3d(x, w, padding=1))
    assert_near(dx, nn.grad.conv3d_input(x.shape, w, dy, padding=1))
    assert_near(dw, 1 + nn.grad.conv3d_weight(x, w.shape, dy, padding=1) / 2)


def test_an_operator_takes_other_sizes_layouts_and_slices(gpu):
    x = torch.randn(1, 2, 4, 4, 7, device=gpu.type)
    for given in (x[..., 1:], x.flatten()[1:193].view(1, 2, 4, 4, 6), x[:, :, :2], x._neg_view()):
        values, indices = voxc.ops.max_pool3d(given, 2, return_indices=True)
        expected = functional.max_pool3d(given, 2, return_indices=True)
        assert values.equal(expected[0]) and indices.equal(expected[1])


def test_an_operator_under_autocast_has_pytorchs_dtype(gpu):
    x, w = torch.randn(1, 16, 3, 4, 4, device=gpu.type), torch.randn(16, 16, 1, 3, 3, device=gpu.type)
    with torch.autocast(gpu.type, torch.bfloat16):
        ours, theirs = voxc.ops.conv3d(x, w), functional.conv3d(x, w)
    assert_near(ours, theirs, 1e-2)
    rounded = functional.conv3d(x.bfloat16().float(), w.bfloat16().float()).bfloat16()
    assert (ours == rounded).float().mean() > 0.95  # so its factors had the precision too


def test_what_an_operator_refuses(gpu):
    x = torch.randn(2, 3, device=gpu.type)
    with pytest.raises(ArgumentError, match="weight is not a dense tensor on"):
        voxc.ops.linear(x, x.cpu().numpy())
    with torch.enable_grad(), pytest.raises(ArgumentError, match="autograd does not follow"):
        voxc.ops.linear(x, nn.Parameter(x))


def network(device):
    layers = [nn.Conv3d(1, 8, 3, padding=1), nn.BatchNorm3d(8), nn.LeakyReLU(inplace=True), nn.Conv3d(8, 8, 1)]
    return nn.Sequential(*layers).eval().to(device)


@pytest.mark.filterwarnings("error:.*in PyTorch", "error:.*each new shape")
def test_a_compiled_model_only_queues_its_work_and_follows_its_weights(gpu):
    model, x = network(gpu.type), torch.randn(1, 1, 3, 4, 5, device=gpu.type)
    compiled = torch.compile(model, backend="voxc", fullgraph=True)
    assert_near(compiled(x), model(x))
    model[0].weight.data.mul_(2)  # which leaves its version as it was
    model[1].running_var.add_(1)
    with gpu.only_queuing():
        y = compiled(x)
    assert_near(y, model(x))
    for shape in [(1, 1, 2, 3, 4), (2, 1, 3, 2, 6)]:
        x = torch.randn(shape, device=gpu.type)
        assert_near(compiled(x), model(x))


@pytest.mark.filterwarnings("error:.*in PyTorch")
def test_autocast_is_the_precision_and_results_have_pytorchs_dtypes(gpu, monkeypatch):
    monkeypatch.setattr(_backend, "compile_graph", spy := mock.Mock(wraps=_backend.compile_graph))
    model, x = network(gpu.type), torch.randn(1, 1, 3, 4, 5, device=gpu.type)

    def function(x, skip):
        y = model(x) + skip
        wide = y.float().mul_(2) + torch.ones(5, device=x.device)
        return y, y[:, 1:], wide, skip[:, 2:]

    skip = torch.randn(1, 8, 3, 4, 5, device=gpu.type).bfloat16()
    with torch.autocast(gpu.type, torch.bfloat16):
        ours, theirs = torch.compile(function, backend="voxc", fullgraph=True)(x, skip), function(x, skip)
    for pair in zip(ours, theirs, strict=True):
        assert_near(*pair, 2e-2)
    assert ours[1].untyped_storage().data_ptr() == ours[0].data_ptr()
    assert spy.call_args.args[1].precision == "bfloat16"


@on_hardware
@torch.no_grad()
def test_a_module_is_captured_by_pytorch(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, x = network("cpu"), torch.randn(1, 1, 3, 4, 5, device="cuda")
    module, y = voxc.compile(model, "cuda", {"x": x.shape}), torch.empty(1, 8, 3, 4, 5, device="cuda")
    module.run({"x": x}, {"output": y})
    x.neg_()
    with _only_queuing_on_hardware():
        module.run({"x": x}, {"output": y}, stream=torch.cuda.current_stream())
    assert_near(y, model.cuda()(x))


def graph_for_cuda(function, *shapes):
    """What `torch.compile` makes of CUDA tensors under CUDA's autocast, with no GPU."""
    found = []

    def backend(graph, examples):
        found.append(graph)
        raise LookupError

    torch.compiler.reset()
    with FakeTensorMode():
        tensors = [torch.empty(shape, device="cuda") for shape in shapes]
    torch.set_autocast_enabled("cuda", True)
    try:
        with pytest.raises(Exception, match="LookupError"):
            torch.compile(function, backend=backend, fullgraph=True)(*tensors)
    finally:
        torch.set_autocast_enabled("cuda", False)
    return found[0]


def test_a_graph_for_cuda_is_traced_on_the_cpu_and_keeps_the_dtypes_of_its_autocast():
    def function(x, w):
        y = functional.conv3d(x, w.to("cuda:0")) + torch.ones(3, device=x.device, dtype=torch.float16)
        return y, y.softmax(1)

    graph = graph_for_cuda(function, (1, 2, 3, 3, 3), (4, 2, 1, 1, 1))
    assert (gpu_of_graph(graph), why_not_on_gpu(graph, torch.device("cuda:0"))) == (torch.device("cuda:0"), None)
    assert (precision_of(graph), result_dtypes(graph)) == ("float16", [torch.float16, torch.float32])
    x, w = torch.randn(1, 2, 3, 3, 3), torch.randn(4, 2, 1, 1, 1)
    y, _ = for_tracing(graph)(w, x)
    assert_near(y, functional.conv3d(x, w) + 1)


def test_a_product_outside_autocast_keeps_float32_and_a_copy_to_the_host_is_pytorchs():
    def partly(x):
        with torch.autocast("cuda", enabled=False):
            exact = x @ x
        return exact @ x

    assert precision_of(graph_for_cuda(partly, (3, 3))) == "float32"
    for function, words in [(lambda x: (x @ x).cpu(), "only some"), (lambda x: (x @ x).view(torch.int16), "views 16")]:
        assert words in why_not_on_gpu(graph_for_cuda(function, (3, 3)), torch.device("cuda:0"))

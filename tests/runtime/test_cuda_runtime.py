"""The runtime and the tuner with modules for a GPU, on the emulator."""

import ctypes
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from cuda_cases import GPU, card_with, cards, emulated, emulated_machine, tally
from device_arrays import OnDevice, WithDLPack, WithInterface
from models import Net, assert_close, reference

import voxc
import voxc_runtime
from voxc.autotune import runner
from voxc.records.file import read_records
from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._cuda.device import Event
from voxc_runtime._cuda.gpus import Card

SHAPE = (1, 2, 3, 4, 6)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    net = Net()
    model = net.model(net.Relu(net.conv(net.conv(net.input(SHAPE), 3), 2, kernel=1)))
    path = tmp_path_factory.mktemp("cuda") / "m.voxc"
    with emulated():
        voxc.compile(model, target=GPU.name).save(path)
    ((name, expected),) = reference(model, net.feeds).items()
    return SimpleNamespace(path=path, x=net.feeds["x"], name=name, expected=expected, model=model)


def test_numpy_arrays_from_several_threads_and_after_pickling(saved):
    module = pickle.loads(pickle.dumps(voxc_runtime.load(saved.path)))
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(module, [saved.x, saved.x.astype("float64"), np.asfortranarray(saved.x)] * 2):
            assert_close(result, saved.expected)
    assert len(module._profile({"x": saved.x})) == 2


@pytest.mark.parametrize("kind", [WithInterface, WithDLPack])
def test_device_arrays_are_used_in_place_on_the_given_stream(saved, kind):
    module = voxc_runtime.load(saved.path)
    x, y = kind(module, saved.x), kind(module, np.full(SHAPE, np.nan, "float32"))
    with emulated(EMULATED_STREAM=4096), card_with(module._manifest["arena_bytes"]):
        assert module.run({"x": x}, {saved.name: y}, stream=SimpleNamespace(cuda_stream=4096))[saved.name] is y
        with pytest.raises(VoxcError, match="CUDA error 400"):
            module.run({"x": x}, {saved.name: y})
    assert_close(y.numpy(), saved.expected)
    assert_close(module(x), saved.expected)
    assert kind is WithInterface or x.stream == 1  # DLPack's name for the default stream


@pytest.mark.parametrize("context", [0, 1, 2], ids=["none", "GPU 0", "GPU 1"])
def test_a_thread_calls_a_module_on_another_gpu_and_keeps_its_context(saved, context):
    with emulated_machine():
        cards().cuCtxSetCurrent(2)
        module = voxc_runtime.load(saved.path)
        x = WithDLPack(module, saved.x)
        cards().cuCtxSetCurrent(0)
    get, put, contexts_made = cards().cuCtxGetCurrent, cards().cuCtxSetCurrent, cards().emulated_contexts_made
    contexts_made()

    def call():
        put(afterwards := ctypes.c_long(context))
        results = module(saved.x), module(x)
        get(ctypes.byref(afterwards))
        return results, afterwards.value

    with emulated_machine(), ThreadPoolExecutor(1) as thread:
        results, afterwards = thread.submit(call).result()
    assert (afterwards, contexts_made() & 1, x.current) == (context, 0, 1)
    for result in results:
        assert_close(result, saved.expected)


def test_pytorchs_own_current_gpu_is_the_tensors_during_the_export(saved, monkeypatch):
    class Tensor(WithDLPack):
        negated, selected = False, None

        def is_neg(self):
            return self.negated

        def __dlpack__(self, stream):
            if self.selected != 0:
                raise BufferError("Can't export tensors on a different CUDA device index")
            return super().__dlpack__(stream)

    module = voxc_runtime.load(saved.path)
    x = Tensor(module, saved.x)
    cuda = SimpleNamespace(device=lambda number: mock.patch.object(x, "selected", number))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, cuda=cuda))
        result, x.negated = module(x), True
        with pytest.raises(ArgumentError, match="resolve_neg"):
            module(x)
    assert_close(result, saved.expected)


def test_device_arrays_that_do_not_fit_are_refused(saved):
    module = voxc_runtime.load(saved.path)
    x = WithInterface(module, saved.x)
    for inputs, out, message in [
        (WithDLPack(module, saved.x.astype("float64")), None, "is float64 with shape"),
        (WithDLPack(module, saved.x[..., :5]), None, r"with shape \(1, 2, 3, 4, 5\)"),
        (WithInterface(module, saved.x, strides=(576, 4, 192, 48, 8)), None, "not laid out"),
        (WithInterface(module, saved.x, data=(x.memory.address + 4, False)), None, "multiple of 16 bytes"),
        (WithInterface(module, saved.x, data=(4096, False)), None, "not in the memory of a GPU"),
        (x, x, "shares memory with input 'x'"),
        (saved.x, WithInterface(module, saved.x, data=(x.memory.address, True)), "read-only"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            module.run({"x": inputs}, out and {saved.name: out})
    with pytest.raises(ArgumentError, match="stream must be"):
        module.run({"x": x}, stream="default")
    with pytest.raises(ArgumentError, match="only a module for a GPU takes a stream"):
        voxc.compile(saved.model).run({"x": saved.x}, stream=0)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"EMULATED_STATUS": 35}, "no NVIDIA driver.*install"),
        ({"EMULATED_STATUS": 100}, "check `nvidia-smi`"),
        ({"EMULATED_STATUS": 221}, "PTX compiler.*own target"),
        ({"EMULATED_STATUS": 802}, "nvidia-fabricmanager"),
        ({"EMULATED_CAPABILITY": 86}, "needs compute capability 9.0, and the emulator has 8.6"),
        ({"EMULATED_MEMORY": 100}, r"out of memory on the emulator: [\d,]+ bytes .* \d+ are free; free some"),
    ],
)
def test_a_machine_that_cannot_run_it(saved, variables, message):
    with emulated(**variables), pytest.raises(VoxcError, match=message):
        voxc_runtime.load(saved.path)


def test_a_call_is_captured_into_the_users_graph(saved):
    module = voxc_runtime.load(saved.path)
    x, middle, y = (WithDLPack(module, np.zeros(SHAPE, "float32")) for _ in range(3))
    device = x.device

    def twice():
        module.run({"x": x}, {saved.name: middle}, stream=stream.handle)
        module.run({"x": middle}, {saved.name: y}, stream=stream.handle)

    with device.stream(1) as stream:
        with pytest.raises(ArgumentError, match="before each capture, call the module once"):
            device.record(twice, stream)
        module(x)
        with pytest.raises(ArgumentError, match="an array is on the host"):
            device.record(lambda: module.run({"x": x}, stream=stream.handle), stream)
        with tally() as capture:
            replay = device.record(twice, stream)
        assert set(vars(capture).values()) == {0}
        device.upload(x.memory.address, saved.x, stream)
        with tally() as afterwards:  # the graph keeps its arena, since it may be replayed on any stream
            expected = module(module(saved.x))
        assert afterwards.allocations
        replay()
    np.testing.assert_array_equal(y.numpy(), expected)


@pytest.mark.parametrize("forbidden", ["allocate", "wait", "download", "event"])
def test_the_emulator_ends_a_capture_as_cuda_does(saved, forbidden):
    x = OnDevice(voxc_runtime.load(saved.path), saved.x)
    device, event = x.device, Event(x.device)
    with device.stream(1) as stream:
        work = {
            "allocate": lambda: device.allocate(8, "a test"),
            "wait": lambda: device.wait(stream),
            "download": lambda: device.copy(x.like.ctypes.data, x.memory.address, 4, stream),
            "event": lambda: device.call("event_wait", event.handle, stream.handle),
        }
        with pytest.raises(VoxcError, match=r"CUDA error 90[05]\); a CUDA graph is being captured"):
            device.record(work[forbidden], stream)


@pytest.mark.parametrize("target", ["host", GPU.name])
def test_one_interface_serves_each_device(saved, target):
    executable = (voxc.compile(saved.model) if target == "host" else voxc_runtime.load(saved.path))._load()
    device, result = executable.device, np.empty(SHAPE, "float32")
    with device.stream(2) as stream:
        sizes = (saved.x.nbytes, result.nbytes, executable.arena_bytes(stream))
        x, y, arena = (device.allocate(size, "a test") for size in sizes)
        replay = device.record(lambda: executable.enqueue([x.address, y.address], arena.address, stream), stream)
        device.upload(x.address, saved.x, stream)
        replay()
        device.download(result, y.address, stream)
        assert_close(result, saved.expected)
        device.clear(y.address, y.size, stream)
        device.download(result, y.address, stream)
    assert not result.any()


def test_tuning(tmp_path, monkeypatch):
    """With open sizes, at the typical ones. The records serve a module that is fixed for those too."""
    net, records = Net(), tmp_path / "records.jsonl"
    model = net.model(net.conv(net.input(SHAPE), 3))
    opening = {"input_shapes": {"x": ("N", 2, "D", "H", "W")}, "typical_shapes": {"x": SHAPE}, "assume_any_size": True}
    with emulated():
        monkeypatch.setattr(runner, "gpus", lambda: (Card("an old one", 80),))
        with pytest.raises(VoxcError, match="cannot run code for cuda-sm90"):
            voxc.tune(model, records, target=GPU.name)
        monkeypatch.setattr(runner, "gpus", lambda: (Card("the emulator", 90),))
        voxc.tune(model, records, target=GPU.name, trials=1, **opening)
        measured = read_records(records)
        assert len({record.choice for record in measured}) == 2
        assert all(record.seconds and record.processor == "the emulator" for record in measured)

        rival = next(record for record in measured if not record.default)
        records.write_text(json.dumps(json.loads(rival.line()) | {"gain": 2}))
        modules = [voxc.compile(model, target=GPU.name, records=records, **shapes) for shapes in (opening, {})]
    for module in modules:
        assert [(own["template"], own["tuned"]) for own in module._manifest["kernels"]] == [(rival.template, True)]
        assert_close(module(net.feeds["x"]), *reference(model, net.feeds).values())

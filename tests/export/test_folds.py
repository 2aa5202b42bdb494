"""Folds and a recipe in a module file, whatever the network."""

import numpy as np
import pytest
from cuda_cases import GPU, emulated
from device_arrays import WithInterface
from models import Net, assert_close, reference

import voxc
import voxc_runtime
from voxc.export import join_folds
from voxc_runtime import ArgumentError


def network(seed, activation="Relu", shape=(1, 2, 3, 4, 6)):
    net = Net(seed=seed)
    model = net.model(net.Identity(net.node(activation, net.conv(net.input(shape), 2, kernel=1))))
    return model, net.feeds["x"]


def joined(models, **options):
    return join_folds((str(number), voxc.compile(model, **options)) for number, model in enumerate(models))


def mean(models, x):
    return np.mean([list(reference(model, {"x": x}).values())[0] for model in models], 0)


def test_only_a_fold_with_other_kernels_has_its_own_library(tmp_path):
    models, x = [network(0)[0], network(1, "Tanh")[0], network(2)[0], network(0)[0]], network(3)[1]
    joined(models).save(tmp_path / "m.voxc")
    module = voxc_runtime.load(tmp_path / "m.voxc")
    assert [(fold._manifest["library"], fold._manifest["weights"]) for fold in module._folds()] == [
        ("model.so", "weights.bin"),
        ("model-fold-1.so", "weights-fold-1.bin"),
        ("model.so", "weights-fold-2.bin"),
        ("model.so", "weights.bin"),
    ]
    assert_close(module(x), mean(models, x))


def test_each_variant_has_every_fold():
    module = joined([network(0)[0], network(1)[0]], target="x86")
    variants = module._folds()[1]._manifest["variants"]
    assert [(each["library"], each["weights"]) for each in variants] == [
        ("model-x86-avx512.so", "weights-fold-1.bin"),
        ("model-x86-avx2.so", "weights-fold-1.bin"),
    ]


def test_folds_on_a_gpu_share_an_arena_and_are_averaged_there(tmp_path):
    models, x = [network(seed)[0] for seed in range(3)], network(3)[1]
    (recipe := tmp_path / "recipe.toml").write_text("[spacing]\nmm = [1, 1, 1]")
    with emulated():
        module = joined(models, target=GPU.name, recipe=recipe)
    assert_close(module(x), mean(models, x))
    assert len({id(frame) for fold in module._folds() for frame in fold._calls()._idle}) == 1
    given, result = WithInterface(module, x), WithInterface(module, np.zeros_like(x))
    out = {module.outputs[0].name: result}
    with given.device.stream(1) as stream:
        given.device.record(lambda: module.run({"x": given}, out, stream=stream.handle), stream)()
    np.testing.assert_array_equal(result.numpy(), sum(fold(x) for fold in module._folds()) / np.float32(3))


def test_folds_with_no_kernel_to_add_them_are_averaged_on_the_host():
    models, x = [network(0)[0], network(1)[0]], network(2)[1]
    with emulated():
        module = joined(models, target=GPU.name)
    assert_close(module(x), mean(models, x))
    with pytest.raises(ArgumentError, match="several folds"):
        module.run({"x": x}, stream=0)


def test_a_module_keeps_its_recipe(tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text('[orientation]\nto = "RAS"\n')
    plain = voxc.compile(network(0)[0])
    assert (plain._recipe, plain._folds()) == (None, [plain])
    voxc.compile(network(0)[0], recipe=recipe).save(tmp_path / "m.voxc")
    module = voxc_runtime.load(tmp_path / "m.voxc")
    assert module._recipe["orientation"] == "RAS"
    with pytest.raises(ArgumentError, match="one output of scores"):
        net = Net()
        voxc.compile(net.model(net.ArgMax(net.input((1, 2, 3, 4, 6)), axis=1)), recipe=recipe)
    with pytest.raises(ArgumentError, match="one input, a volume or a slice"):
        voxc.compile(network(0, shape=(1, 2, 5))[0], recipe=recipe)
    with pytest.raises(ArgumentError, match="only from a trained nnU-Net folder"):
        voxc.compile(network(0)[0], folds=[0])

"""Models that come from PyTorch: in `voxc.compile`, under `torch.compile`, and from both of its ONNX exporters."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from cases import LIMITS, assert_close
from monai.data import MetaTensor
from monai.inferers import SlidingWindowInferer
from torch import nn

import voxc
from benchmarks import networks, zoo
from benchmarks.coverage import compile_exported, vary_norms
from voxc.codegen import llvm as codegen
from voxc.export import tools
from voxc.torch import _backend, _kept

SHAPE = (1, 2, 4, 6, 6)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def prepared(make, shape):
    network, x = networks.seeded(make, shape)
    vary_norms(network)
    return network, x


def block(seed=0):
    """The first bias folds with the batch norm, and the instance norm cancels the second."""
    torch.manual_seed(seed)
    network = nn.Sequential(
        nn.Conv3d(2, 16, 1), nn.BatchNorm3d(16), nn.ReLU(), nn.Dropout(),
        nn.Conv3d(16, 16, 1), nn.InstanceNorm3d(16, affine=True),
    )  # fmt: skip
    vary_norms(network)
    return network.eval()


@torch.no_grad()
def assert_matches(actual, network, *inputs):
    expected = copy.deepcopy(network).double().eval()(*(x.double() for x in inputs))
    assert_close(torch.as_tensor(actual).numpy(), expected, LIMITS["network"])


class Pair(nn.Module):
    def forward(self, image, prior):
        return {"difference": image - 2 * prior, "prior": prior + 1e-9}


class Branching(nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x - 1


def test_a_module_is_taken_in_eval_mode_and_keeps_its_own():
    network, x = block().train(), torch.randn(SHAPE)
    network[2].eval()
    state, modes = copy.deepcopy(network.state_dict()), [layer.training for layer in network.modules()]
    module = voxc.compile(network, input_shapes={"scan": SHAPE})
    with pytest.raises(voxc.VoxcError, match="PyTorch cannot export the module.*channels"):
        voxc.compile(network, input_shapes={"scan": (1, 3, 4, 6, 6)})
    assert [layer.training for layer in network.modules()] == modes
    torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=0)
    assert_matches(module.run({"scan": x})["output"], network, x)


def test_inputs_go_by_name_and_a_dict_names_the_outputs():
    module = voxc.compile(Pair(), input_shapes={"prior": (3,), "image": (2, 3)})
    results = module.run({"image": torch.ones(2, 3), "prior": torch.zeros(3)})
    assert {name: y.ravel()[0] for name, y in results.items()} == pytest.approx({"difference": 1, "prior_out": 1e-9})


class Decided(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("w", torch.tensor([0.5, -1.0, 2.0, 1.0]))

    def forward(self, x):
        picked, written = x[:, self.w > 0], x.clone()
        written[:, self.w > 0] = picked * 2
        branch = torch.cond(self.w.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))
        first = x[:, : self.w.argmax().item()]
        return picked.flatten() / picked.shape[1], written, x[:, self.w.argsort()], first, branch, x[x[:, 0].argmax()]


def test_the_weights_may_decide_orders_sizes_and_branches():
    x = torch.randn(3, 4)
    results = voxc.compile(Decided(), input_shapes={"x": (3, 4)}).run({"x": x})
    for actual, expected in zip(results.values(), Decided()(x), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x[x > 0], "depends on the data"),
        (lambda x: x.nonzero(), "depends on the data"),
        (lambda x: x.new_ones(x.argmax().item()), "depends on the data"),
        (lambda x: x.sort()[0], "aten.sort.* is not supported"),
        (lambda x: x + torch.rand(4), "random"),
    ],
)
def test_the_data_may_not(function, words):
    network = nn.Module()
    network.forward = function
    with pytest.raises(voxc.VoxcError, match=words):
        voxc.compile(network, input_shapes={"x": (4,)})


class Pathways(nn.Module):
    def forward(self, clips, extra, gain):
        return (clips[0] - 2 * clips[1])[extra["rows"]] * gain


def test_example_inputs_are_flattened_in_order(tmp_path):
    x, y, rows = torch.randn(3, 4), torch.randn(3, 4), torch.tensor([2, 0])
    examples = ([x, x], {"rows": rows}, 1.5)  # one tensor twice is still two inputs
    module = voxc.compile(Pathways(), example_inputs=examples)
    assert [each.name for each in module.inputs] == ["clips_0", "clips_1", "extra_rows"]
    assert_close(module(x, y, rows), Pathways()([x, y], {"rows": rows}, 1.5))
    with mock.patch("voxc.autotune.session.tune") as tune:
        voxc.tune(Pathways(), tmp_path / "records.jsonl", example_inputs=examples)
    assert [each.name for each in tune.call_args.args[0].model.graph.input] == ["clips_0", "clips_1", "extra_rows"]
    for model, given, words in [(Pathways(), x, "must be a tuple"), ("a.onnx", (x,), "torch.nn.Module")]:
        with pytest.raises(voxc.VoxcError, match=words):
            voxc.compile(model, example_inputs=given)


@pytest.mark.parametrize("is_norm_first", [False, True])
@torch.no_grad()
def test_the_backend_takes_the_fast_paths_of_a_transformer(is_norm_first):
    torch.manual_seed(0)
    options = {"activation": "gelu" if is_norm_first else "relu", "norm_first": is_norm_first, "batch_first": True}
    layer, x = nn.TransformerEncoderLayer(8, 2, 6, **options).eval(), torch.randn(3, 3, 8)
    for weights in layer.parameters():
        weights.normal_(std=0.5)
    padding, later = torch.tensor([[0, 0, 1], [0, 1, 1], [0, 0, 0]]).bool(), torch.ones(3, 3).triu(1).bool()

    def function(x):
        each_head = layer.self_attn(x, x, x, attn_mask=later, average_attn_weights=False)
        return layer(x), layer(x, src_key_padding_mask=padding), layer(x, later, padding), *each_head

    for found, wanted in zip(torch.compile(function, backend="voxc", fullgraph=True)(x), function(x), strict=True):
        assert_close(found.numpy(), wanted, LIMITS["network"])


@pytest.mark.parametrize(
    ("make", "shapes", "words"),
    [
        (block, None, "needs the name and the shape"),
        (block, SHAPE, "needs the name and the shape"),
        (block, {"x": (1, 2, 4.5)}, "integers"),
        (block, {"x": (1, -2, 4)}, "below 1"),
        (lambda: block().to("meta"), {"x": SHAPE}, r"\.cpu\(\)"),
        (lambda: nn.LazyConv3d(2, 1), {"x": SHAPE}, "lazy"),
        (Branching, {"x": SHAPE}, "control flow"),
    ],
)
def test_a_module_that_cannot_be_compiled(make, shapes, words, capfd):
    with pytest.raises(voxc.VoxcError, match=words):
        voxc.compile(make(), input_shapes=shapes)
    assert capfd.readouterr() == ("", "")


@torch.no_grad()
def test_the_backend_follows_the_weights_without_compiling_again():
    network, other, x = block(), block(2), torch.randn(SHAPE)
    compiled = torch.compile(network, backend="voxc")
    assert_matches(compiled(x), network, x)
    changes = [
        lambda: network.load_state_dict(block(1).state_dict()),
        lambda: network[0].bias.data.add_(1),  # it leaves the version counter alone
        lambda: network[1].running_var.numpy().fill(3),
        lambda: network[4].weight.data.copy_(network[4].weight.flip(0)),
        lambda: setattr(network[5], "bias", nn.Parameter(torch.randn(16))),
    ]
    with (
        mock.patch.object(codegen, "build", side_effect=AssertionError),
        mock.patch.object(tools, "_run_compiler", side_effect=AssertionError),
        mock.patch("torch.export.export", side_effect=AssertionError),
    ):
        for change in changes:
            change()
            assert_matches(compiled(x), network, x)
        second = torch.compile(other, backend="voxc")
        second(x)
        with mock.patch("voxc.torch._backend.compile_graph", side_effect=AssertionError):
            assert_matches(compiled(x), network, x)
            assert_matches(second(x), other, x)


@torch.no_grad()
@pytest.mark.parametrize(("limit", "value", "counts"), [
    ("_MOST_FOR_A_GRAPH", 16, [5, 5, 5]), ("_MOST_FOR_A_GRAPH", 4, [5, 10, 15]), ("_MOST_BYTES", 1, [5, 10, 15]),
])  # fmt: skip
def test_five_folds_are_packed_once_if_they_fit(limit, value, counts, monkeypatch):
    monkeypatch.setattr(_kept, "_kept", [])
    monkeypatch.setattr(_kept, limit, value)
    network, folds = block(), [block(seed).state_dict() for seed in range(5)]
    compiled = torch.compile(network, backend="voxc")
    with mock.patch.object(_backend, "compile_graph", wraps=_backend.compile_graph) as compiler:
        for count, scan in zip(counts, torch.randn(3, *SHAPE)):
            for fold in folds:
                network.load_state_dict(fold)
                assert_matches(compiled(scan), network, scan)
            assert compiler.call_count == count


def across_a_break(x):
    y = x * 2
    head = y[:, :2]
    torch._dynamo.graph_break()
    return head.sigmoid_(), y


@pytest.mark.filterwarnings("ignore:this call runs in PyTorch")
@pytest.mark.parametrize(
    "function",
    [
        across_a_break,
        lambda x: ((y := x + 1), y, y.T, y[1].expand(2, -1), y.view(torch.int32)),
        lambda x: (x[1:], x.T + 1, x.clone()),
        lambda x: (*(x * 2).chunk(2, 1), (x * 2)[::2]),
    ],
)
@pytest.mark.parametrize("lazy", [False, True])
def test_the_backend_keeps_views_and_lazy_flags(function, lazy):
    seen = []
    for each in (function, torch.compile(function, backend="voxc")):
        x = torch.arange(12.0).reshape(3, 4)
        x = torch._neg_view(x) if lazy else x
        results = each(x)
        seen.append([[y.stride() for y in results]])
        for y in results:
            y[0, 0] += 1
            seen[-1].append([other.clone() for other in (x, *results)])
    torch.testing.assert_close(*seen)


@torch.no_grad()
def test_the_backend_says_once_that_a_meta_tensor_is_not_traced():
    network, x = block(), MetaTensor(torch.randn(SHAPE), meta={"scan": "a"})
    with pytest.warns(UserWarning) as said:
        y = torch.compile(network, backend="voxc")(x)
    assert sum("as_tensor" in str(each.message) for each in said) == 1
    assert isinstance(y, MetaTensor) and y.meta["scan"] == "a"
    assert_matches(y.as_tensor(), network, x.as_tensor())


@torch.no_grad()
@pytest.mark.filterwarnings("error:.*not on voxc")
def test_the_backend_keeps_a_subclass():
    class Tagged(torch.Tensor):
        pass

    network, x = block(), torch.randn(SHAPE)
    y = torch.compile(network, backend="voxc", fullgraph=True)(x.as_subclass(Tagged))
    assert type(y) is Tagged
    assert_matches(y, network, x)


def test_the_backend_leaves_gradients_to_pytorch():
    network, x = block(), torch.randn(SHAPE)
    with pytest.warns(UserWarning, match="needs gradients"):
        y = torch.compile(network, backend="voxc")(x)
    actual, expected = (torch.autograd.grad(each.exp().sum(), network[0].weight) for each in (y, network(x)))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("layer", [1, 3, -1], ids=["batch norm", "dropout", "instance norm"])
def test_the_backend_refuses_training_mode(layer):
    network = block()
    network.append(nn.InstanceNorm3d(network(torch.randn(SHAPE)).shape[1], track_running_stats=True).eval())
    network[layer].train()
    with torch.no_grad(), pytest.raises(voxc.VoxcError, match=r"training mode.*model\.eval\(\)"):
        torch.compile(network, backend="voxc")(torch.randn(SHAPE))


def test_the_backend_keeps_a_change_to_an_input():
    x = torch.tensor([-1.0, 2.0])
    with pytest.warns(UserWarning, match="in place"):
        y = torch.compile(lambda x: x.relu_() + 1, backend="voxc")(x)
    assert (x.tolist(), y.tolist()) == ([0, 2], [1, 3])


def test_the_backend_follows_sizes_and_numbers():
    compiled = torch.compile(lambda x, gain: (x.flatten() * gain, x.shape[0] + 1), backend="voxc", dynamic=True)
    for rows, gain in [(2, 1.5), (3, 1.5), (3, 2.5)]:
        y, count = compiled(torch.ones(5, rows).T, gain)
        assert (y.tolist(), count) == ([gain] * 5 * rows, rows + 1)


def test_a_monai_inferer_with_a_last_smaller_batch():
    network, scan = block(), MetaTensor(torch.randn(1, 2, 4, 6, 12))
    inferer = SlidingWindowInferer(SHAPE[2:], sw_batch_size=2, overlap=0.5)
    with torch.inference_mode():
        actual, expected = inferer(scan, torch.compile(network, backend="voxc", fullgraph=True)), inferer(scan, network)
    assert_close(actual.numpy(), expected, LIMITS["network"])


SMALL = {
    "segresnet": (zoo.segmenter("SegResNet", init_filters=16, blocks_down=(1, 1), blocks_up=(1,)), (1, 1, 8, 8, 12)),
    "anisotropic": (zoo.dynunet([(1, 3, 3), 3, 3], [1, (1, 2, 2), 2], filters=[8, 8, 8]), (4, 1, 4, 8, 8)),
    "unet": (zoo.segmenter("UNet", channels=(4, 16), strides=(2,), num_res_units=1), (1, 1, 8, 8, 8)),
    "x3d": (lambda: zoo.x3d((24,), (1,)), (4, 3, 5, 12, 12)),
}


@pytest.mark.parametrize(
    ("name", "opset", "legacy"),
    [
        ("segresnet", 11, True),
        ("segresnet", 21, False),
        ("anisotropic", 17, True),
        ("unet", 13, True),
        ("x3d", 0, False),
    ],
)
def test_exported_networks(name, opset, legacy):
    network, x = prepared(*SMALL[name])
    module = compile_exported(network, x, opset, legacy)
    assert_matches(module(x), network, x)
    if name == "segresnet":
        kernels = [kernel["operator"] for kernel in module._manifest["kernels"]]
        assert sum(kernel.startswith("normalise + relu + conv") for kernel in kernels) == 7


def test_einsum_of_booleans():
    class Outer(nn.Module):
        def forward(self, a, b):
            return torch.einsum("ab,cb->ca", a, b)

    a, b = torch.tensor([[True], [False], [True]]), torch.tensor([[False], [True]])
    found = voxc.compile(Outer().eval(), example_inputs=(a, b))(a, b)
    np.testing.assert_array_equal(found, Outer()(a, b).numpy(), strict=True)

"""Logits or probabilities: the graph or the recipe decides, and never the scan."""

import dataclasses
import io

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from window_modules import WINDOW, copier, scorer, with_recipe

import voxc
from voxc.frontend.models import import_model
from voxc.graph.passes import simplified
from voxc.graph.score_kinds import score_kinds
from voxc.options import Options
from voxc_runtime import Module, VoxcError, sliding_window
from voxc_runtime._scans.recipe import Recipe
from voxc_runtime._scans.score_kinds import score_kind

BOX, MIXED = torch.full((2, 2, 3, 3, 3), 1 / 54), torch.tensor([3.0, -2]).view(1, 2, 1, 1, 1)
HEADS = {
    "logits": [
        lambda y: y,
        lambda y: F.interpolate(F.max_pool3d(y, 2), scale_factor=2, mode="trilinear")[:, :1],
        lambda y: y * y.sigmoid() + y.flip(2) / 2,
        lambda y: F.conv3d(y.sigmoid(), MIXED),
        lambda y: F.linear(y.movedim(1, -1), MIXED.view(1, 2)).movedim(-1, 1),
        lambda y: torch.cat([y.relu(), y.relu()], 1),
        torch.tanh,
    ],
    "probabilities": [
        torch.sigmoid,
        lambda y: y.softmax(1)[:, 1:],
        lambda y: F.interpolate(F.avg_pool3d(y, 2).sigmoid(), scale_factor=2, mode="trilinear"),
        lambda y: torch.stack([y.sigmoid(), 1 - y.flip(2).sigmoid()]).mean(0),
        lambda y: (y.sigmoid() + F.hardsigmoid(y)) / 2,
        lambda y: 1 / (1 + torch.exp(-y)),
        lambda y: (y.tanh() + 1) / 2 * y.clamp(0, 1),
        lambda y: F.conv3d(y.sigmoid(), BOX, padding=1),
        lambda y: (y > 0).float(),
    ],
    None: [
        lambda y: y.log_softmax(1),
        lambda y: y.exp() / (1 + y.exp()),
        lambda y: 255 * y.sigmoid(),
        lambda y: torch.cat([y, y.sigmoid()], 1),
        F.softplus,
    ],
}
SCAN = np.resize(np.float32([0.1, 0.3, 0.6, 0.9]), WINDOW)


class Headed(nn.Module):
    def __init__(self, head, channels):
        super().__init__()
        self.head, self.layer = head, nn.Conv3d(1, channels, 1)
        self.layer.weight.data.fill_(1), self.layer.bias.data.fill_(0)
        self.eval()

    def forward(self, x):
        return self.head(self.layer(x))


def compiled(head, channels=1):
    return voxc.compile(Headed(head, channels), input_shapes={"x": (1, 1, *WINDOW)})


def labels(module, scan=SCAN, **options):
    return sliding_window(module, scan, affine=np.eye(4), scores=False, **options)[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "head"), [(kind, head) for kind, heads in HEADS.items() for head in heads])
def test_the_graph_shows_what_its_scores_are(kind, head):
    network, file = Headed(head, 2), io.BytesIO()
    torch.onnx.export(network, (torch.zeros(1, 1, 4, 4, 4),), file, dynamo=False)
    for graph in (import_model(network, {"x": (1, 1, 4, 4, 4)}), import_model(onnx.load_from_string(file.getvalue()))):
        assert list(score_kinds(simplified(graph, Options())).values()) == [kind] * bool(kind)


@pytest.mark.parametrize("head", [lambda y: y, torch.sigmoid])
@pytest.mark.parametrize("recipe", [None, Recipe(), Recipe(activation="sigmoid")])
def test_one_channel_has_one_threshold_whatever_the_scan(head, recipe):
    module = compiled(head) if recipe is None else with_recipe(compiled(head), recipe)
    for scan in (SCAN, SCAN - 0.2):
        np.testing.assert_array_equal(labels(module, scan), scan > 0)
        np.testing.assert_array_equal(labels(module, scan, prepared=True), scan > 0)


def test_a_recipe_adds_no_second_activation():
    module = compiled(torch.sigmoid)
    scores = sliding_window(with_recipe(module, Recipe(activation="sigmoid")), SCAN, affine=np.eye(4))
    np.testing.assert_array_equal(scores, sliding_window(module, SCAN))


@pytest.mark.parametrize("module", [copier, lambda: with_recipe(copier(), Recipe())])
def test_where_the_graph_is_unclear_the_user_says(module):
    for scan in (SCAN, 100 * SCAN - 50):
        with pytest.raises(VoxcError, match="--scores-are"):
            labels(module(), scan)
    assert labels(module(), scores_are="logits").all()
    np.testing.assert_array_equal(labels(module(), scores_are="probabilities"), SCAN > 0.5)
    np.testing.assert_array_equal(sliding_window(module(), SCAN, affine=np.eye(4))[0, 0], SCAN)


def test_where_the_graph_is_unclear_the_recipe_says():
    np.testing.assert_array_equal(labels(with_recipe(copier(), Recipe(scores_are="probabilities"))), SCAN > 0.5)
    assert labels(with_recipe(copier(), Recipe(activation="sigmoid"))).all()


def test_logits_and_probabilities_are_not_averaged():
    with pytest.raises(VoxcError, match="cannot be averaged"):
        labels([scorer(classes=1), compiled(torch.sigmoid)])


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("logits", lambda y: y),
        ("probabilities", torch.sigmoid),
        ("probabilities", lambda y: y.softmax(1)[:, 1:]),
        (None, lambda y: y.log_softmax(1)),
        (None, lambda y: 255 * y.sigmoid()),
    ],
)
def test_a_module_of_format_2_has_only_its_kernels_to_show_it(kind, head):
    contents = compiled(head, 2)._contents
    manifest = {key: value for key, value in contents.manifest.items() if key != "score_kinds"}
    assert score_kind([Module(dataclasses.replace(contents, manifest=manifest))]) == kind

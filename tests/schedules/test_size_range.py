"""The default of an open dense layer, which must serve the volumes around the typical one."""

import pytest

from voxc.ir.kernel import Kernel
from voxc.ir.operators import Convolution
from voxc.ir.sizes import at_sizes, named, typical
from voxc.ir.view import View
from voxc.schedules.choice import choose
from voxc.schedules.cpu.size_range import nearby_kernels
from voxc.schedules.cpu.templates.staged_winograd import StagedWinograd
from voxc.target import load_target

TARGET = load_target("x86-avx2")


def dense(channels, volume, padding=1):
    window = {"kernel": (3, 3, 3), "before": (padding,) * 3, "after": (padding,) * 3}
    layer = Convolution(batch=1, channels=channels, filters=channels, volume=volume, **window)
    x, y = (View.channels_last(shape, "float32") for shape in (layer.input_shape, layer.output_shape))
    return Kernel(layer, x, y, View.planar((1, *layer.weight_shape), "float32"))


def open_volume(*sizes):
    return tuple(map(named, "DHW", sizes))


def test_a_deep_layer_loses_less_away_from_its_typical_volume():
    kernel = dense(512, open_volume(2, 7, 7))
    smallest, *_, largest = nearby_kernels(kernel)
    assert (smallest.convolution.volume, largest.convolution.volume) == ((1, 5, 5), (3, 10, 10))
    best = {
        end: choose(at_sizes(kernel, dict(zip("DHW", map(int, end.convolution.volume)))), TARGET, "auto")
        for end in (smallest, largest)
    }

    def worst_loss(knobs):
        return max(knobs.cycles(end, TARGET) / best[end].cycles(end, TARGET) for end in best)

    assert worst_loss(choose(kernel, TARGET, "auto")) < worst_loss(choose(typical(kernel), TARGET, "auto"))


@pytest.mark.parametrize(("depth", "points"), [(2, 3), (named("D", 2), 4)])
def test_an_estimate_leaves_out_the_padding_only_where_the_code_can(depth, points):
    kernel, knobs = dense(64, (depth, named("H", 7), named("W", 7))), StagedWinograd((2, 2, 2), 4, 2, 1)
    sample = next(sample for sample in nearby_kernels(kernel) if sample == typical(kernel))
    assert [knobs.packed_format(each, TARGET).axes["d"] for each in (kernel, sample)] == [points, points]


def test_volumes_that_an_unpadded_layer_cannot_take_are_left_out():
    kernel = dense(64, open_volume(3, 20, 20), padding=0)
    assert min(sample.convolution.volume[0] for sample in nearby_kernels(kernel)) == 3
    assert choose(kernel, TARGET, "auto").is_legal(typical(kernel), TARGET)

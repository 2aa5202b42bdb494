"""Layers drawn by a seed from the shapes that real 3D networks have: tune on some seeds, and report on others."""

import math
import random
from collections.abc import Callable
from typing import Any

from voxc.ir.operators import Convolution

from .layer_file import Layer, operator_of

# About the largest of layers.toml, so that a set is checked and timed in minutes.
MOST_FLOPS, MOST_ELEMENTS = 20e9, 1 << 24
BOTTLENECK_VOXELS = 512  # up to here a layer's weights outweigh its volume, and layers.toml does not call it dense

Entry = dict[str, Any]  # as in layers.toml


def _unet_stage(draw: random.Random, stages: tuple[int, ...] = (0, 0, 1, 1, 2, 3)) -> tuple[Entry, int, list[int]]:
    """A stage's plain layer, the next stage's width, and the stride that leads there.

    As in nnU-Net's plans, an axis of thick slices has no taps and no stride until the others have caught up with it.
    """
    base, stage, thick = draw.choice([16, 24, 32, 32, 32, 48]), draw.choice(stages), draw.choice([0, 0, 0, 1, 2])
    if thick:
        patch = [draw.randrange(12, 49, 4), draw.randrange(128, 321, 32), draw.randrange(128, 321, 32)]
    else:
        patch = [draw.randrange(64, 193, 16) for _ in range(3)]
    if draw.random() < 0.3:  # a whole scan, cropped to its foreground
        patch = [size + draw.randrange(1, 16) for size in patch]
    halvings = [max(stage - thick, 0), stage, stage]
    size = [max(math.ceil(whole / 2**times), 4) for whole, times in zip(patch, halvings)]
    width, wider = (min(base << level, 384 if base % 3 == 0 else 320) for level in (stage, stage + 1))
    flat = stage < thick
    return {"channels": [width, width], "size": size, "kernel": [1 if flat else 3, 3, 3]}, wider, [2 - flat, 2, 2]


def _unet(draw: random.Random) -> Entry:
    return _unet_stage(draw)[0]


def _merge(draw: random.Random) -> Entry:
    """After the skip connection. Where the decoder only interpolates, the deeper stage keeps its width."""
    entry, wider, _ = _unet_stage(draw)
    width = entry["channels"][0]
    return entry | {"channels": [width + draw.choice([width, width, wider]), width]}


def _bottleneck(draw: random.Random) -> Entry:
    return _unet_stage(draw, (4, 5))[0] | {"size": [draw.randint(4, 8) for _ in range(3)]}


def _unet_stem(draw: random.Random) -> Entry:
    entry = _unet_stage(draw, (0,))[0]
    return entry | {"channels": [draw.choice([1, 1, 2, 4]), entry["channels"][0]]}


def _head(draw: random.Random) -> Entry:
    entry = _unet_stage(draw, (0,))[0]
    return entry | {"channels": [entry["channels"][0], draw.choice([2, 3, 4, 14, 25])], "kernel": 1}


def _unet_down(draw: random.Random) -> Entry:
    entry, wider, stride = _unet_stage(draw)
    return entry | {"channels": [entry["channels"][0], wider], "kernel": 3, "stride": stride}


def _unet_up(draw: random.Random) -> Entry:
    entry, wider, stride = _unet_stage(draw)
    size = [math.ceil(whole / step) for whole, step in zip(entry["size"], stride)]
    channels = [wider, entry["channels"][0]]
    return {"channels": channels, "size": size, "kernel": stride, "stride": stride, "transposed": True}


def _vnet(draw: random.Random) -> Entry:
    stage = draw.randrange(4)
    return {"channels": 16 << stage, "size": [draw.randrange(64, 129, 16) >> stage for _ in range(3)], "kernel": 5}


def _dilated(draw: random.Random) -> Entry:
    """HighResNet's and MeshNet's, which never leave the full resolution."""
    size = [draw.randrange(48, 97, 8) for _ in range(3)]
    return {"channels": draw.choice([5, 16, 21, 32, 64]), "size": size, "dilation": draw.choice([2, 2, 4, 8])}


def _decoder(draw: random.Random) -> Entry:
    """Of a latent diffusion model, which narrows as it grows."""
    stage, widest = draw.randrange(3), draw.choice([128, 256])
    width = widest >> stage
    size = [draw.randint(10, 28) << stage for _ in range(3)]
    return {"channels": [draw.choice([width, min(2 * width, widest)]), width], "size": size}


def _generator(draw: random.Random) -> Entry:
    stage, widest = draw.randrange(4), draw.choice([256, 512])
    channels = [widest >> stage, widest >> stage + 1]
    return {"channels": channels, "size": [4 << stage] * 3, "kernel": 4, "stride": 2, "transposed": True}


def _clip(draw: random.Random, sides: tuple[int, ...], halvings: int, frame_halvings: int = 0) -> list[int]:
    frames, side = draw.choice([8, 16, 16, 32]), math.ceil(draw.choice(sides) / 2**halvings)
    return [max(frames >> frame_halvings, 2), side, side]


def _resnet_stage(draw: random.Random, stages: int = 4) -> tuple[int, list[int]]:
    stage = draw.randrange(stages)
    return 64 << stage, _clip(draw, (112, 112, 128, 160), stage + 1, stage)


def _video(draw: random.Random) -> Entry:
    """A ResNet's, or C3D's, which widens after a pooling."""
    width, size = _resnet_stage(draw)
    return {"channels": [draw.choice([width, width, max(width // 2, 64)]), width], "size": size}


def _video_down(draw: random.Random) -> Entry:
    width, size = _resnet_stage(draw, 3)
    return {"channels": [width, 2 * width], "size": size, "kernel": draw.choice([3, 3, 1]), "stride": 2}


def _video_stem(draw: random.Random) -> Entry:
    stems = [(64, [3, 7, 7]), (64, [1, 7, 7]), (45, [1, 7, 7]), (8, [5, 7, 7]), (24, [1, 3, 3]), (64, [7, 7, 7])]
    filters, kernel = draw.choice(stems)
    size, stride = _clip(draw, (112, 160, 224), 0), [2 if kernel[0] == 7 else 1, 2, 2]
    return {"channels": [3, filters], "size": size, "kernel": kernel, "stride": stride}


def _spatial(draw: random.Random) -> Entry:
    """The first half of a (2+1)D layer, which has a 3x3x3 one's weights in all, or the middle of a SlowFast block."""
    width, size = _resnet_stage(draw)
    return {"channels": [width, draw.choice([width * 9 // 4, width])], "size": size, "kernel": [1, 3, 3]}


def _temporal(draw: random.Random) -> Entry:
    width, size = _resnet_stage(draw)
    return {"channels": [draw.choice([width * 9 // 4, 4 * width]), width], "size": size, "kernel": [3, 1, 1]}


def _inception(draw: random.Random) -> Entry:
    """A branch of I3D."""
    stage = draw.randrange(2)
    pairs = [[(96, 128), (16, 32), (128, 192), (32, 96)], [(96, 208), (112, 224), (24, 64), (144, 288), (160, 320)]]
    return {"channels": list(draw.choice(pairs[stage])), "size": _clip(draw, (224, 256), stage + 3, stage)}


def _grouped(draw: random.Random) -> Entry:
    """ResNeXt's."""
    stage = draw.randrange(3)
    return {"channels": 128 << stage, "size": _clip(draw, (112, 128, 224), stage + 2, stage + 1), "groups": 32}


def _x3d_stage(draw: random.Random) -> tuple[int, int, list[int]]:
    """Its width, the width inside a block, and its volume."""
    stage = draw.randrange(4)
    width, side = draw.choice([24, 24, 32]) << stage, math.ceil(draw.choice([160, 182, 224, 312]) / 2 ** (stage + 2))
    return width, width * 9 // 4, [draw.choice([4, 13, 16, 16]), side, side]


def _x3d_pointwise(draw: random.Random) -> Entry:
    width, inner, size = _x3d_stage(draw)
    return {"channels": draw.choice([[width, inner], [inner, width]]), "size": size, "kernel": 1}


def _x3d_depthwise(draw: random.Random) -> Entry:
    _, inner, (frames, *sides) = _x3d_stage(draw)
    step = draw.choice([1, 1, 1, 2])
    size = [frames, *(side * step for side in sides)]
    return {"channels": inner, "size": size, "stride": [1, step, step], "groups": inner}


def _mednext_stage(draw: random.Random) -> tuple[int, list[int]]:
    stage = draw.choice([0, 0, 1, 1, 2, 3])
    return 32 << stage, [draw.randrange(64, 129, 16) >> stage for _ in range(3)]


def _mednext_pointwise(draw: random.Random) -> Entry:
    width, size = _mednext_stage(draw)
    inner = width * draw.choice([2, 3, 4])
    return {"channels": draw.choice([[width, inner], [inner, width]]), "size": size, "kernel": 1}


def _mednext_depthwise(draw: random.Random) -> Entry:
    width, size = _mednext_stage(draw)
    return {"channels": width, "size": size, "kernel": draw.choice([3, 5, 5, 7]), "groups": width}


# Every seed draws as many of each family, so that the geometric means of two seeds are of the same mix.
FAMILIES: dict[str, dict[Callable[[random.Random], Entry], int]] = {
    "dense": {_unet: 6, _merge: 3, _decoder: 1, _video: 3, _spatial: 3, _inception: 2},
    "other": {
        **{_bottleneck: 1, _unet_stem: 1, _head: 1, _unet_down: 2, _unet_up: 2, _vnet: 1, _dilated: 1, _generator: 1},
        **{_video_stem: 2, _video_down: 1, _temporal: 2, _grouped: 1},
        **{_x3d_pointwise: 2, _x3d_depthwise: 2, _mednext_pointwise: 1, _mednext_depthwise: 1},
    },
}


def draw_layers(seed: int) -> list[Layer]:
    layers: dict[Convolution, Layer] = {}
    for group, families in FAMILIES.items():
        for family, count in families.items():
            name, before = family.__name__.removeprefix("_"), len(layers)
            draw = random.Random(f"{name} {seed}")  # so a change to one family leaves the others' layers alone
            while len(layers) < before + count:
                operator = _small_enough(family(draw))
                if group != "dense" or math.prod(operator.volume) > BOTTLENECK_VOXELS:
                    layers.setdefault(operator, Layer(f"{name}_{len(layers) - before + 1}", group, operator))
    return list(layers.values())


def _small_enough(entry: Entry) -> Convolution:
    """As on a smaller patch: the longest axes lose a quarter at a time, and a multiple of 4 stays one."""
    while True:
        operator, size = operator_of(entry), entry["size"]
        elements = max(math.prod(operator.input_shape), math.prod(operator.output_shape))
        if operator.flops <= MOST_FLOPS and elements <= MOST_ELEMENTS:
            return operator
        longest = max(size)
        entry = entry | {"size": [each - (each // 16 * 4 or 1) * (each == longest) for each in size]}

"""The input of one box, staged in cache: padded, converted, through the prologue, and perhaps transformed."""

from collections.abc import Callable, Mapping, Sequence

from tvm import tirx

from ....te_ops.functions import narrow
from ....te_ops.operands import Operands
from ....te_ops.stages import VOXEL, Axes, Element, Expr, Index, Stage, compute, ravel, within
from ....te_ops.toom_cook import Matrix
from ...nest import Nest
from ...template import ceil_div, divisor
from .tiling import BOXES, Tiling, box_input
from .transform import Transform

# Adds the sample and the box to a point of a stage whose axes do not name them.
Place = Callable[[Index], Index]

_LONGEST_VECTOR = 512


def as_named(at: Index) -> Index:
    return at


def in_bfloat16(element: Element) -> Element:
    return lambda at: narrow(element(at), "bfloat16")


class _Slab:
    """Along an axis that has a matrix it holds Winograd's points, which are read as the taps of the first voxel."""

    _line_inputs = 1  # along the width, where that is cut into lines

    def __init__(
        self, axes: Axes, padded: Element, matrices: Mapping[str, Matrix] | None, rounded: bool = False
    ) -> None:
        self._matrices = matrices or {}
        axes = {**axes, **{axis: len(matrix) for axis, matrix in self._matrices.items()}}
        self._transform = Transform("input", axes, self._matrices, padded, load_once=True)
        self.stage = compute("slab", axes, in_bfloat16(self._transform.value) if rounded else self._transform.value)

    def schedule(self, nest: Nest) -> None:
        if self._matrices:
            outer = [axis for axis in self.stage.axes if axis not in (*self._matrices, "lane")]
            self._transform.schedule(nest, self.stage, outer)
        else:
            nest.arrange(self.stage)

    def skip_the_excess(self, nest: Nest, boxes: Sequence[Tiling], task: Index, strip: int) -> None:
        """The inputs that no output reads, nor the `strip` that runs past the last one."""
        for number, (name, box) in enumerate(zip(VOXEL, boxes)):
            loop, step = ("line", self._line_inputs) if name not in self.stage.axes else (name, 1)
            if name not in self._matrices:
                outputs = box.size + (strip - 1) * box.spacing * (name == "w")
                first, end = box.output(task[BOXES[number]]) * box.stride, (outputs - 1) * box.stride + box.reach
                limit = first + nest.variables(self.stage, [loop])[loop] * step * box.gap, end
                nest.only_within(self.stage, loop, lambda _, limit=limit: [limit])  # type: ignore[misc]


class ChannelSlab(_Slab):
    """Channels are innermost. `channel` maps a point, whose last axis is "lane", to a channel of the source."""

    def __init__(
        self,
        operands: Operands,
        boxes: Sequence[Tiling],
        task: Axes,
        channels: Axes,
        channel: Element,
        place: Place = as_named,
        matrices: Mapping[str, Matrix] | None = None,
        *,
        rounded: bool = False,
    ) -> None:
        """If `rounded`, it holds the bits of bfloat16s."""
        source, kernel = operands.source, operands.kernel
        assert source
        is_plain = not (matrices or kernel.prologue) and kernel.convolution.padding_mode == "zeros"
        is_copy = rounded and is_plain and source.view.dtype == "bfloat16"

        def padded(at: Index) -> Expr:
            at = place(at)
            position = (at.sample, channel(at), *box_input(boxes, at, at.on(VOXEL)))
            if not is_copy:
                return operands.read_padded(position)
            inside = within(position[2:], source.view.shape[2:])
            return tirx.if_then_else(inside, source.load(position), tirx.const(0, "uint16"))

        self._boxes = boxes
        axes = {**task, **{name: a.span for name, a in zip(VOXEL, boxes)}, **channels}
        super().__init__(axes, padded, matrices, rounded and not is_copy)

    def __call__(self, at: Index, voxel: Sequence[Expr], taps: Sequence[Expr]) -> Expr:
        return self.stage(at, **{name: a.local(own, tap) for name, a, own, tap in zip(VOXEL, self._boxes, voxel, taps)})


class GroupSlab(ChannelSlab):
    """For lanes that are the filters of whole groups. It loads their channels as they lie, and shuffles them."""

    def __init__(
        self, operands: Operands, boxes: Sequence[Tiling], task: Axes, lanes: int, first: Element, place: Place
    ) -> None:
        convolution = operands.kernel.convolution
        channels, filters = convolution.group_channels, convolution.group_filters
        together = {"lane": lanes // filters * channels}
        super().__init__(operands, boxes, task, together, lambda at: first(at) + at.lane, place)
        self._loaded = loaded = self.stage
        axes = {axis: size for axis, size in loaded.axes.items() if axis != "lane"}
        axes |= {"channel": channels, "lane": lanes}
        self.stage = compute("shuffled", axes, lambda at: loaded(at, lane=at.lane // filters * channels + at.channel))

    def schedule(self, nest: Nest) -> None:
        nest.arrange(self.stage, unrolled=["channel"])
        nest.compute_at(self._loaded, self.stage, "w")
        nest.arrange(self._loaded)


class WidthSlab(_Slab):
    """The channels of one group, with the width innermost. Under a stride, lanes need its phases stored apart."""

    def __init__(
        self,
        operands: Operands,
        boxes: Sequence[Tiling],
        task: Axes,
        lanes: int,
        place: Place = as_named,
        matrices: Mapping[str, Matrix] | None = None,
    ) -> None:
        width, channels = boxes[2], operands.kernel.convolution.group_channels
        self._boxes, self._lanes, self._phases = boxes, lanes, width.stride if width.in_lanes else 1

        self._line_inputs = lanes * self._phases

        def padded(at: Index) -> Expr:
            at = place(at)
            voxel = box_input(boxes, at, (at.d, at.h, (at.line * lanes + at.lane) * self._phases + at.phase))
            return operands.read_padded((at.sample, at.group * channels + at.channel, *voxel), lanes_differ=True)

        rows = {"channel": channels, "d": boxes[0].span, "h": boxes[1].span, "phase": min(self._phases, width.span)}
        lines = {"line": ceil_div(width.span, self._phases * lanes), "lane": lanes}
        super().__init__({**task, **rows, **lines}, padded, matrices)

    def __call__(self, at: Index, voxel: Sequence[Expr], taps: Sequence[Expr]) -> Expr:
        d, h, w = (axis.local(own, tap) for axis, own, tap in zip(self._boxes, voxel, taps))
        reach = taps[2] * self._boxes[2].dilation
        phase, w = (0, w) if self._phases == 1 else (reach % self._phases, voxel[2] + reach // self._phases)
        return self.stage(at, d=d, h=h, phase=phase, line=w // self._lanes, lane=w % self._lanes)


class ScalarSlab:
    """The channels of one group, for a product that reads an element at a time. It keeps the source's order."""

    def __init__(
        self,
        operands: Operands,
        boxes: Sequence[Tiling],
        task: Axes,
        widest: int,
        place: Place = as_named,
        matrices: Mapping[str, Matrix] | None = None,
        *,
        rounded: bool = False,
    ) -> None:
        assert operands.kernel.source
        channels = operands.kernel.convolution.group_channels
        # Channels that the lanes do not divide are one long vector, which LLVM cuts up.
        self._lanes = divisor(channels, _LONGEST_VECTOR) if channels % widest else widest
        lines = {"line": channels // self._lanes, "lane": self._lanes}
        self._slab = (
            ChannelSlab(
                operands,
                boxes,
                task,
                lines,
                lambda at: at.group * channels + ravel(at, lines),
                place,
                matrices,
                rounded=rounded,
            )
            if operands.kernel.source.is_channels_last
            else WidthSlab(operands, boxes, task, widest, place, matrices)
        )

    def __call__(self, at: Index, channel: Expr, voxel: Sequence[Expr], taps: Sequence[Expr]) -> Expr:
        return self._slab(at.but(channel=channel, line=channel // self._lanes, lane=channel % self._lanes), voxel, taps)

    def schedule(self, nest: Nest, consumer: Stage, axis: str) -> None:
        nest.compute_at(self._slab.stage, consumer, axis)
        self._slab.schedule(nest)

    def skip_the_excess(self, nest: Nest, boxes: Sequence[Tiling], task: Index, strip: int) -> None:
        self._slab.skip_the_excess(nest, boxes, task, strip)

"""Why a model is refused. What is valid ONNX and yet refused names its `Limitation`, which the manual lists."""

from enum import Enum

from voxc_runtime import VoxcError


class Limitation(Enum):
    """Each value is a line of docs/models.md."""

    OPERATOR_SET = "Operator sets below 7, and definitions newer than operator set 29."
    OPERATOR = "Any operator that is not listed above, such as `Loop` or `QLinearConv`."
    TYPE = "Types other than bool, float16, float32, float64 and integers of 8 to 64 bits, and sparse tensors."
    CONTAINER_PORT = "A sequence or an optional as an input or an output of the model."
    EMPTY = "An empty tensor as the input of a layer other than `Concat`."
    SETTING_FROM_DATA = "Sizes, axes, pads or positions in a sequence that come from the data."
    SHAPE_FROM_DATA = "`NonZero`, `Unique`, `Compress`, `NonMaxSuppression` or `Range` of the data."
    SORT = "`TopK` of the data."
    BRANCH = "`If` on the data."
    RANDOM = "`Dropout` in training mode."
    SAVED_STATISTICS = "The outputs `saved_mean` and `saved_var` of `BatchNormalization`."
    MIXED_TYPES = "An instance or group normalisation, or a convolution, whose inputs differ in type."
    WINDOW_RANK = "Convolution, pooling and `Col2Im` over more than three axes."
    WINDOW_IN_PADDING = "Pooling whose padding is as large as its kernel."
    LP_POOL_CEILING = "`LpPool` with `ceil_mode`."
    UNPOOL_SHAPE = "`MaxUnpool` with an `output_shape` other than its default."
    BOOLEAN_COLUMNS = "`Col2Im` of booleans."
    CROP_TO_NOTHING = "A `Pad` that crops all of its input, or a `Resize` that shrinks it to nothing."
    CROP_AND_RESIZE = "`Resize` with `tf_crop_and_resize`."
    INTEGER_INTERPOLATION = "`Resize` or `GridSample` that interpolates integers."
    CUBIC_VOLUME = "`GridSample` that is not 2D or 3D, or is cubic in 3D."
    UNIT_GRID = "`AffineGrid` that aligns the corners of an axis of size 1."
    REGION_MAXIMUM = "`RoiAlign` with `mode=max`."
    LONG_SEQUENCE = "`LSTM`, `GRU` or `RNN` over more than 1,024 steps."
    SCATTER_MEAN = "A scatter with `reduction=mean`."
    OPEN_SIZE = "An open size where [the table above](#open-sizes) rules one out."
    OUTSIDE_WEIGHTS = "External weights outside the model's folder."


class Unsupported(VoxcError):
    """A valid model that voxc does not take."""

    def __init__(self, message: str, limitation: Limitation | None = None) -> None:
        super().__init__(message)
        self.limitation = limitation


class Refusal(Exception):
    """A node that cannot be compiled. The message continues a sentence that starts with the node's name.

    Without a limitation, the node breaks ONNX's rules.
    """

    def __init__(self, message: str, limitation: Limitation | None = None) -> None:
        super().__init__(message)
        self.limitation = limitation

    def of(self, label: str) -> VoxcError:
        return Unsupported(f"{label} {self}", self.limitation) if self.limitation else VoxcError(f"{label} {self}")

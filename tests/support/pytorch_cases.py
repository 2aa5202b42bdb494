"""Random calls of PyTorch's layers and functions.

The arguments come from a layer's signature or an operator's schema, so none is left out. Each is drawn by its name or
its type, and a call is drawn again until PyTorch takes it.
"""

# ruff: noqa: SIM905

import inspect
import math
import random
import re
import warnings
from dataclasses import dataclass, replace

import torch
from torch import nn

LAYERS = [
    *(
        f"{kind}{rank}d"
        for kind in """Conv ConvTranspose AvgPool MaxPool LPPool AdaptiveAvgPool AdaptiveMaxPool MaxUnpool BatchNorm
        InstanceNorm Dropout ZeroPad ConstantPad CircularPad ReflectionPad ReplicationPad""".split()
        for rank in (1, 2, 3)
    ),
    *"""GroupNorm LayerNorm RMSNorm LocalResponseNorm SyncBatchNorm Upsample UpsamplingBilinear2d UpsamplingNearest2d
    Linear Bilinear Embedding Flatten Unflatten Fold Unfold PixelShuffle PixelUnshuffle ChannelShuffle Dropout
    AlphaDropout FeatureAlphaDropout CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid
    LogSoftmax Mish PReLU ReLU ReLU6 RReLU SELU SiLU Sigmoid Softmax Softmax2d Softmin Softplus Softshrink Softsign Tanh
    Tanhshrink Threshold CosineSimilarity PairwiseDistance MultiheadAttention TransformerEncoderLayer
    TransformerDecoderLayer RNNCell GRUCell LSTMCell RNN GRU LSTM""".split(),
]
# These have code of their own in Python. Any other function is an operator.
FUNCTIONS = ["interpolate", "pad", "grid_sample", "affine_grid", "normalize"]
OPERATORS = """
abs acos acosh add addbmm addcdiv addcmul addmm addmv addr all amax amin aminmax angle any argmax argmin asin asinh atan
atan2 atanh avg_pool2d avg_pool3d baddbmm binary_cross_entropy_with_logits bitwise_and bitwise_left_shift bitwise_not
bitwise_or bitwise_right_shift bitwise_xor bmm cat ceil chunk clamp clamp_max clamp_min clone constant_pad_nd conv3d
conv_transpose3d copysign cos cosh cosine_similarity count_nonzero cross cumprod cumsum deg2rad diag diag_embed diagonal
diagonal_scatter diff dist div dot elu eq erf erfc exp exp2 expand expm1 fake_quantize_per_tensor_affine fill flip floor
floor_divide fmax fmin fmod frac full_like gather ge gt hardtanh heaviside histc huber_loss hypot index_add index_copy
index_fill index_select inner instance_norm isclose isfinite isinf isnan isneginf isposinf kron l1_loss le lerp
linalg_vector_norm linear log log10 log1p log2 log_softmax logaddexp logaddexp2 logcumsumexp logical_and logical_not
logical_or logical_xor logit logsumexp lt masked_fill masked_scatter matmul max maximum mean meshgrid min minimum mm
movedim mse_loss mul mv nan_to_num nanmean nansum narrow ne neg new_full new_zeros norm ones_like outer permute pow prod
reciprocal remainder renorm repeat repeat_interleave reshape roll rot90 round rsqrt rsub scaled_dot_product_attention
scatter scatter_add scatter_reduce select select_scatter sgn sign signbit sin sinc sinh slice slice_scatter
smooth_l1_loss softmax special_entr special_erfcx special_log_ndtr special_ndtr special_xlog1py split split_with_sizes
sqrt square squeeze stack std std_mean sub sum take take_along_dim tan tensordot tile trace transpose trapezoid tril
triu trunc unbind unfold unsqueeze var var_mean view where xlogy zeros_like
""".split()
# What has no schema to draw from. `x` and `y` have one shape, `i` and `j` are indices, and `k` is a small number.
EXPRESSIONS = [
    "x[..., k // 2 :: k]", "x[i]", "x[..., i]", "x[i, ..., j]", "x[:, i, j]", "x[None, -1]", "x * y.sum().item()",
    "put(x, (i,), y[:1])", "put(x, (..., slice(1, None, k)), k)", "put(x, y > 0, k)", "put(x, (i, ..., j), k)",
    "x.index_put((i,), y[0], accumulate=True)", "torch.einsum('...ab,...cb->...ca', x, y)", "x.to(torch.float16)",
    "x.as_strided((2, k), (k, 1), 1)", "x.contiguous(memory_format=torch.channels_last)", "(x * 4).long() >> k",
    "torch.view_as_real(torch.complex(x, y) * torch.polar(y, x).conj())", "(torch.complex(x, y).exp() / 2j).abs()",
    "x[None, ..., j[:, None]]", "x + torch.linspace(-1, k, x.shape[-1])",
    "x * torch.arange(x.shape[-1]) + torch.ones(x.shape)",
]  # fmt: skip
NAMES = [*LAYERS, *FUNCTIONS, *OPERATORS, *EXPRESSIONS]

REFUSED = r"Dimname|view\.dtype|where\(|repeat_interleave\.(self_)?Tensor"  # casts of bits, shapes from data
ONLY_FLOATS = r"\.conv(\d|_tr)|Conv|Bilinear2d|mode='\w*(linear|cubic)"
DTYPES = [torch.float32] * 12 + [torch.float64] * 2 + [torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, 1.0, -1.0, 0.5, 1e-6, 30.0, -30.0]
# Deprecated, private, or without an effect on a value.
NOT_DRAWN = {"self", "args", "kwargs", "device", "layout", "pin_memory", "process_group", "min_value", "max_value"}
NOT_DRAWN |= {"_weight", "_freeze", "out", "generator"}


def put(x, place, value):
    x = x.clone()
    x[place] = value
    return x


class Source(str):
    def __repr__(self):
        return str(self)


@dataclass
class Case:
    """`source` is an expression in `layer` and the tensors `t`. Those in `fixed` are weights, and the rest inputs."""

    source: str
    layer: nn.Module
    tensors: list
    fixed: list

    def __post_init__(self):
        self.function = eval(f"lambda layer, t: {self.source}", {"torch": torch, "put": put})

    def __str__(self):
        kinds = [f"{each.dtype}{list(each.shape)}{' fixed' * fixed}" for each, fixed in zip(self.tensors, self.fixed)]
        return f"{self.source} with t = {', '.join(kinds)}{getattr(self.layer, 'made', '')}"


class Draw:
    """One attempt at a call."""

    def __init__(self, name, generator, dtype):
        self.name, self.random, self.dtype, self.tensors, self.has_specials = name, generator, dtype, [], False
        stated = re.search(r"(\d)d(_|$)", name) or name in ("Fold", "Unfold") and (0, 2)
        self.rank = int(stated[1]) if stated else self.pick(1, 2, 3, 3)
        if stated or name in (*LAYERS, *FUNCTIONS):
            self.shape = [self.pick(1, 2), self.pick(1, 2, 3, 4, 6, 8), *(self.whole(1, 9) for _ in range(self.rank))]
            self.shape = self.shape[self.pick(0, 0, 0, 0, 1) :]
        else:
            self.shape = [self.pick(1, 2, 3, 4, 5, 17) for _ in range(self.pick(0, 1, 2, 2, 3, 3, 3, 4))]
        self.sizes, self.masks_are_bool = self.shape or [1], self.pick(True, False)
        self.channels, self.last = self.sizes[max(-self.rank - 1, -len(self.sizes))], self.sizes[-1]

    def pick(self, *options):
        return self.random.choice(options)

    def whole(self, low, high):
        return self.random.randint(low, high)

    def real(self):
        return self.pick(0.0, 1.0, 0.5, 2.0, -1.0, *(round(self.random.uniform(-1, 3), 2) for _ in range(5)))

    def axis(self):
        return self.whole(-len(self.sizes), len(self.sizes) - 1)

    def axes(self):
        count = len(self.shape)
        chosen = self.random.sample(range(count), self.pick(count, self.whole(0, count), min(count, 1)))
        return [axis - self.pick(0, count) for axis in chosen]

    def each(self, *options):
        """One for every spatial axis, or one for all."""
        return self.pick(self.pick(*options), *[tuple(self.pick(*options) for _ in range(self.rank))] * 3)

    def add(self, tensor):
        self.tensors.append(tensor)
        return Source(f"t[{len(self.tensors) - 1}]")

    def tensor(self, shape, dtype=None):
        dtype, values = dtype or self.dtype, torch.randn(shape, dtype=torch.float64) * self.pick(0.5, 1, 2)
        if not dtype.is_floating_point:
            return self.add(values > 0 if dtype == torch.bool else (values * 3).long().to(dtype))
        if self.has_specials:
            values = values.where(torch.rand(shape) < 0.7, torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), shape)])
        return self.add(self.pick(values, values, values, (values * 2).round() / 2).to(dtype))  # with ties

    def indices(self, shape, high=None):
        return self.add(torch.randint(high or min(self.sizes), shape))

    def operand(self, name, kind):
        shape, channels, last = self.shape, self.channels, self.last
        broadcast = [self.pick(1, size, size) for size in shape[self.whole(0, len(shape)) :]]
        other = [self.pick(size, size, self.whole(1, 4)) for size in shape]
        match name:
            case _ if not self.tensors and name != "condition" and self.name != "Embedding":
                return self.tensor(shape)
            case "condition" | "mask":
                return self.tensor(broadcast if self.tensors else shape, torch.bool)
            case "indices" if "Unpool" in self.name:  # a place that is named twice has no one value
                return self.add(torch.rand(*shape[: -self.rank], math.prod(shape[-self.rank :])).argsort().view(shape))
            case "index" if re.search("scatter|copy|put", self.name) and not re.search("add|reduce", self.name):
                return self.add(torch.rand(self.pick(shape, [last])).argsort(self.unique_along % len(self.sizes)))
            case "index" | "indices" | "input" if name != "input" or self.name == "Embedding":
                return self.indices(self.pick(shape, other, [last], [3]) or [1])
            case "running_var":
                return self.add(torch.rand(channels, dtype=self.dtype) + 0.1)
            case "batch1" | "batch2" if self.name == "addbmm":
                return self.tensor([2, shape[0], 3] if name == "batch1" else [2, 3, last])
            case "grid":
                return self.add(torch.randn(shape[0], *other[2:], len(shape) - 2, dtype=self.dtype))
            case "weight" if "conv" in self.name:
                return self.tensor([self.pick(channels, 4), self.pick(1, channels), *other[2:]])
            case _ if "mask" in name:
                size = self.pick(*shape[:-1])
                sizes = self.pick([size, size], shape[:2], shape[1::-1], [*shape[:-1], size])
                return self.add(torch.rand(sizes) < 0.2) if self.masks_are_bool else self.tensor(sizes)
        transposed = shape[:-2] + shape[:-3:-1]
        sizes = self.pick(shape, shape, shape, broadcast, broadcast, other, transposed, [channels], [last], [4, last])
        return self.tensor(sizes, self.pick(None, None, None, self.pick(*DTYPES)) if name == "other" else None)

    def argument(self, name, kind="", default=None):
        """`kind` is the type in a schema."""
        is_optional = kind.startswith("Optional") or (not kind and default is None)
        if is_optional and self.pick(1, 0, 0):
            return None
        kind = kind.removeprefix("Optional[")
        if kind.startswith("List[Tensor"):
            return [self.operand(name, kind) for _ in range(self.whole(1, 3))]
        if kind.startswith("Tensor"):
            return self.operand(name, kind)
        if kind.startswith("bool") or isinstance(default, bool) or name in ("align_corners", "recompute_scale_factor"):
            # To a layer, `is_causal` is a promise about its mask.
            return not (self.name in LAYERS and "causal" in name) and self.pick(True, False)
        value = self.by_name(name, kind)
        if kind.startswith("List") and not isinstance(value, list | tuple):
            return [value] * self.rank
        return value

    def by_name(self, name, kind):
        pick, whole, shape, is_list = self.pick, self.whole, self.shape, kind.startswith("List")
        is_window = re.search("conv|pool|fold$|2col|col2", self.name.lower()) and self.name != "unfold"
        match name:
            case "dtype" if self.name in LAYERS:
                return Source(self.dtype)
            case "dtype":
                return Source(pick(torch.float32, torch.float64, *[torch.int64] * (not self.has_specials)))
            case "memory_format":
                return Source(pick(torch.contiguous_format, torch.preserve_format, torch.channels_last))
            case _ if re.fullmatch(r"(start_|end_)?(dim(s|ension)?|axis)\d?|source|destination", name):
                self.unique_along = self.axis()
                return self.axes() if is_list else self.unique_along
            case "in_channels" | "num_features" | "num_channels" | "num_parameters":
                return pick(self.channels, self.channels, 1)
            case (
                "in_features"
                | "in1_features"
                | "in2_features"
                | "embed_dim"
                | "d_model"
                | "input_size"
                | "kdim"
                | "vdim"
            ):
                return self.last
            case "out_channels" | "out_features" | "hidden_size" | "dim_feedforward" | "embedding_dim":
                return pick(1, 3, 4, 8, 16, self.channels, self.last)
            case "num_embeddings":
                return 9
            case "groups" | "num_groups" | "num_heads" | "nhead" | "num_layers" | "upscale_factor" | "downscale_factor":
                return pick(1, 2, 2, 3, self.channels if "groups" in name else 1)
            case "kernel_size":
                return self.each(1, 2, 3, 3, 4)
            case "stride" | "dilation" if is_window:
                return self.each(1, 1, 2, 2, 3)
            case "padding" if kind.startswith("str") or ("Conv" in self.name and not whole(0, 4)):
                return pick("same", "valid")
            case "padding" | "output_padding" if is_window:
                return self.each(0, 0, 1, 1, 2)
            case "padding" | "pad":
                return tuple(pick(-(min(shape[-self.rank :]) > 2), 0, 1, 1, 2, 3) for _ in range(2 * self.rank))
            case "size" if self.name == "affine_grid":
                self.tensors[0] = torch.randn(shape[0], self.rank, self.rank + 1, dtype=self.dtype)
                return shape
            case "output_size" | "size" if self.name in (*LAYERS, *FUNCTIONS) and "Norm" not in self.name or is_window:
                return self.each(*range(1, 13), 1, 1, *[None] * 3 * ("Adaptive" in self.name))
            case "scale_factor":
                return self.each(0.5, 0.7, 1.0, 1.3, 1.5, 2.0, 2.0, 3.0)
            case "normalized_shape":
                return shape[-whole(1, 3) :]
            case "size" | "shape" | "sizes" | "unflattened_size" if is_list or not kind and "Norm" not in self.name:
                return pick([-1, pick(1, 2, 3)], shape[::-1], [2, *(pick(size, 3) for size in shape)])
            case "eps" | "layer_norm_eps":
                return pick(1e-5, 1e-3, 0.1, 0.4)
            case "p" | "ord" | "norm_type" if "ropout" not in self.name:
                return pick(1, 2, 2.0, 3, 1.5, 0, Source("torch.inf"))
            case "p" | "dropout" | "momentum" | "lower" | "upper" | "lambd":
                return round(self.random.random(), 2)
            case "dropout_p":
                return 0.0
            case "max_norm":  # it changes the weights as it runs
                return None
            case "mode" | "padding_mode" | "approximate" | "rounding_mode" | "reduce" | "activation" | "nonlinearity":
                return pick(*WORDS[name].split())
            case "scale" if self.name != "elu":
                return pick(0.1, 0.37, 1.0, 2.0)
            case "reduction":
                return whole(0, 2)
            case "alpha" | "beta" | "value" if not self.dtype.is_floating_point:  # `torch.export` insists
                return whole(0, 3)
            case "indexing":
                return pick("ij", "xy")
        if is_list:
            return [whole(-1, 3) for _ in range(pick(1, 2, len(shape)))]
        if kind.startswith("int") or name in WHOLE:
            return pick(-2, -1, 0, 1, 1, 2, 2, 3, 4)
        if kind.startswith(("float", "number")) or name in REAL:
            return pick(self.real(), self.real(), whole(-2, 3) if kind.startswith("number") else self.real())
        raise NotImplementedError(f"nothing draws {name!r} of {self.name}")

    def keywords(self, function, tensors=()):
        given = {name: each for name, each in inspect.signature(function).parameters.items() if name not in NOT_DRAWN}
        values = []
        for name, each in given.items():
            kind = ("Optional[Tensor" if each.default is None else "Tensor") * (name in tensors or "mask" in name)
            values.append(self.argument(name, kind, each.default if name != "dtype" else 0))
        return ", ".join(f"{name}={value!r}" for name, value in zip(given, values))

    def layer(self):
        kind = getattr(nn, self.name)
        made = f"nn.{self.name}({self.keywords(recurrent(kind) if issubclass(kind, nn.RNNBase) else kind.__init__)})"
        layer = eval(made, {"torch": torch, "nn": nn}).eval()
        layer.to(self.dtype if self.dtype.is_floating_point else torch.float32).made = f" and layer = {made}"
        for name, tensor in layer.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(0.1, 2) if "running_var" in name else tensor.normal_(0, 0.5)
        return layer, f"layer({self.keywords(layer.forward, TENSORS)})".replace("=t[0]", "=t[0].clone()")

    def operator(self):
        packet = getattr(torch.ops.aten, self.name)
        overload = getattr(packet, self.pick(*packet.overloads()))
        schema = overload._schema
        names = [each.name for each in schema.arguments]
        if schema.is_mutable or re.search(REFUSED, str(schema)) or not torch._C._dispatch_has_kernel(overload.name()):
            raise ValueError("not an overload that voxc takes")
        self.has_specials = self.pick(0, 0, 1) and bool({torch.Tag.pointwise, torch.Tag.reduction} & {*overload.tags})
        self.has_specials &= not self.name.endswith("_mean")  # PyTorch's running mean of an infinity is a NaN
        self.unique_along, values = 0, []
        for name, each in zip(names, schema.arguments):
            if name == "self" or name not in NOT_DRAWN:
                values.append(f"{name}=" * each.kwarg_only + repr(self.argument(name, str(each.type))))
        return f"torch.ops.{overload}({', '.join(values)})"

    def case(self):
        layer = nn.Identity()
        if self.name in LAYERS:
            layer, source = self.layer()
        elif self.name in FUNCTIONS:
            source = f"torch.nn.functional.{self.name}({self.keywords(getattr(nn.functional, self.name), TENSORS)})"
        elif self.name in OPERATORS:
            source = self.operator()
        else:
            i = torch.randperm(min(self.sizes))[:3]
            known = {"x": self.tensor(self.shape), "y": self.tensor(self.shape), "k": self.whole(1, 3)}
            known |= {"i": self.add(i - self.pick(0, len(i)) * (len(i) == max(self.sizes))), "j": self.add(i.flip(0))}
            source = re.sub(r"\b[xyijk]\b", lambda found: str(known[found[0]]), self.name)
        return Case(source, layer, self.tensors, [False, *(self.pick(False, True) for _ in self.tensors[1:])])


WORDS = {
    "mode": "nearest nearest-exact linear bilinear trilinear bicubic area constant reflect replicate circular",
    "padding_mode": "zeros zeros reflect replicate circular border reflection",
    "approximate": "none tanh",
    "rounding_mode": "floor trunc",
    "reduce": "sum prod mean amax amin add multiply",
    "activation": "relu gelu",
    "nonlinearity": "relu tanh",
}
WHOLE = ("divisor_override", "padding_idx", "size", "proj_size")
REAL = ("alpha", "beta", "k", "value", "threshold", "min_val", "max_val", "negative_slope", "init")
TENSORS = "input input1 input2 x x1 x2 indices query key value src tgt memory hx grid theta".split()


def recurrent(kind):
    """Their signatures say only `*args, **kwargs`."""
    parameters = dict(inspect.signature(nn.RNNBase.__init__).parameters)
    del parameters["mode"]
    if kind is not nn.LSTM:
        del parameters["proj_size"]
    if kind is nn.RNN:
        parameters["nonlinearity"] = inspect.Parameter("nonlinearity", inspect.Parameter.KEYWORD_ONLY, default="")

    def function():
        pass

    function.__signature__ = inspect.Signature(list(parameters.values()))
    return function


def tensors_of(result):
    return [each for each in torch.utils._pytree.tree_leaves(result) if isinstance(each, torch.Tensor)]


def draw(name, seed):
    generator = random.Random(f"{name} {seed}")
    torch.manual_seed(generator.getrandbits(32))
    for attempt in range(20_000):
        if attempt % 300 == 0:  # or the dtypes that PyTorch takes most readily would crowd out the others
            dtype = generator.choice(DTYPES)
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                warnings.filterwarnings("error", "input's size at dim")  # torch.compile cannot trace a warning
                case = Draw(name, generator, dtype).case()
                results = tensors_of(case.function(case.layer, case.tensors))
        except Exception as error:
            if str(error).startswith("nothing draws"):
                raise
            continue
        if not dtype.is_floating_point and re.search(ONLY_FLOATS, str(case)):
            continue
        if "MaxPool" in name and len(results) > 1 and results[0].double().min() < -1e9:
            continue  # a dilated window that is all padding has no index
        if name in ("nansum", "nanmean") and ", []" in case.source:
            continue  # PyTorch traces it with the wrong shape
        if name == "instance_norm" and re.search(r"\], True, \d|running_var=t.*use_input_stats=True", case.source):
            continue  # it changes its running statistics, and is refused as training
        if name.startswith("put(x, y > 0") and not case.tensors[0].dim():
            continue  # PyTorch cannot trace a mask with no axes
        if case.tensors and results and all(0 < each.numel() < 20_000 for each in [*results, *case.tensors]):
            return case
    raise AssertionError(f"PyTorch took no call of {name}")


def open_axes(case, generator):
    """By the place of each input that has some, its shape with names. Equal sizes have one name, unless they are 1."""
    first, weights = case.tensors[0], [*case.layer.parameters(), *case.layer.buffers()]
    taken = {size for x, fixed in zip(case.tensors, case.fixed) if fixed for size in x.shape}
    stated = re.search(r"(\d)d", str(case))
    channels = max(0, first.dim() - int(stated[1]) - 1) if stated else first.dim() - 1 if weights else None
    free = [axis for axis, size in enumerate(first.shape) if axis != channels and size not in taken] or [0]
    chosen = generator.sample(free, generator.choice([1, len(free), len(free)]))
    own = tuple(f"S{size}_{axis * (size == 1)}" if axis in chosen else size for axis, size in enumerate(first.shape))
    names = {size: name for size, name in zip(first.shape, own) if isinstance(name, str) and size > 1}
    shapes = {
        at: own if x.shape == first.shape else tuple(names.get(size, size) for size in x.shape)
        for at, x in enumerate(case.tensors)
        if not case.fixed[at]
    }
    return {at: shape for at, shape in shapes.items() if any(isinstance(size, str) for size in shape)}


def resized(case, shapes, generator):
    """The same call at a few other sizes that PyTorch takes, the smallest first."""
    names = sorted({size for shape in shapes.values() for size in shape if isinstance(size, str)})
    needs_unique_indices = re.search("scatter|copy|put|Unpool", str(case))
    found = []
    for most in (1, 2, 3, 5, 8, 8, 13, 13, 24, 24):
        sizes, tensors = {name: generator.randint(1, most) for name in names}, list(case.tensors)
        for at, shape in shapes.items():
            for axis, name in enumerate(shape):
                if name in sizes:
                    tensors[at] = tensors[at].index_select(axis, torch.randint(tensors[at].shape[axis], [sizes[name]]))
        if needs_unique_indices and any(case.tensors[at].dtype == torch.int64 for at in shapes if at):
            continue
        try:
            results = tensors_of(case.function(case.layer, tensors))
        except (RuntimeError, ValueError, IndexError, AssertionError):
            continue
        if "MaxPool" not in str(case) or len(results) == 1 or results[0].double().min() > -1e9:
            found.append(replace(case, tensors=tensors))
    return found

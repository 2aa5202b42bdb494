"""The network that a configuration describes, in the present layout of the plans or in the older one."""

from dataclasses import dataclass, replace

from ...ir.operators import Shape
from .values import Value

MAX_STAGES, MAX_DEPTH = 16, 64

_DEPTHS = {"PlainConvUNet": "n_conv_per_stage", "ResidualEncoderUNet": "n_blocks_per_stage"}
_ARGUMENTS = {
    *("n_stages", "features_per_stage", "kernel_sizes", "strides", "n_conv_per_stage_decoder", "stem_channels"),
    *("conv_op", "conv_bias", "norm_op", "norm_op_kwargs", "nonlin", "nonlin_kwargs"),
    *("dropout_op", "dropout_op_kwargs", "deep_supervision"),  # these act only in training
}
_ONLY_DEFAULTS = {"nonlin_first": False, "bottleneck_channels": None}


@dataclass(frozen=True)
class Stage:
    features: int
    kernel: Shape
    stride: Shape
    depth: int  # in convolutions, or in residual blocks


@dataclass(frozen=True)
class Normalization:
    running: bool = False  # by stored statistics, as a batch norm is
    epsilon: float = 1e-5
    affine: bool = True


@dataclass(frozen=True)
class Architecture:
    residual: bool
    stages: tuple[Stage, ...]
    decoder_depths: tuple[int, ...]  # from the coarsest
    stem_features: int | None = None
    bias: bool = True
    norm: Normalization = Normalization()
    slope: float = 0.01  # of the leaky ReLU


def read_architecture(configuration: Value, rank: int, trainer: str) -> Architecture:
    is_older = "architecture" not in configuration and "UNet_class_name" in configuration
    architecture = (_older if is_older else _present)(configuration, rank)
    # This trainer overrides the plans.
    return replace(architecture, norm=Normalization(running=True)) if trainer == "nnUNetTrainerBN" else architecture


def _present(configuration: Value, rank: int) -> Architecture:
    architecture = configuration.get("architecture")
    name = _network_name(architecture.get("network_class_name"), "dynamic_network_architectures.")
    given = architecture.get("arch_kwargs")
    _check_keys(given, {*_ARGUMENTS, _DEPTHS[name]})
    count = given.get("n_stages").whole(2, MAX_STAGES)
    _layer(given.get("conv_op"), f"Conv{rank}d")
    if (dropout := given.get("dropout_op", None)).raw is not None:
        _layer(dropout, "Dropout", f"Dropout{rank}d")
    features = [each.whole() for each in given.get("features_per_stage").repeated(count)]
    stem = given.get("stem_channels", None)
    return Architecture(
        name == "ResidualEncoderUNet",
        _stages(features, given.get("kernel_sizes"), given.get("strides"), given.get(_DEPTHS[name]), rank),
        _depths(given.get("n_conv_per_stage_decoder"), count - 1),
        None if stem.raw is None else stem.whole(),
        given.get("conv_bias", False).flag(),
        _normalization(given, rank),
        _slope(given),
    )


def _older(configuration: Value, rank: int) -> Architecture:
    name = _network_name(configuration.get("UNet_class_name"), "")
    depths = configuration.get("n_conv_per_stage_encoder")
    if not 2 <= (count := len(depths.elements())) <= MAX_STAGES:
        raise depths.error(f"a list of 2 to {MAX_STAGES}")
    first, most = (configuration.get(key).whole() for key in ("UNet_base_num_features", "unet_max_num_features"))
    features = [min(first << number, most) for number in range(count)]
    kernels, strides = configuration.get("conv_kernel_sizes"), configuration.get("pool_op_kernel_sizes")
    return Architecture(
        name == "ResidualEncoderUNet",
        _stages(features, kernels, strides, depths, rank),
        _depths(configuration.get("n_conv_per_stage_decoder"), count - 1),
    )


def _network_name(value: Value, package: str) -> str:
    """A class of that name in another package may compute anything."""
    module, _, name = value.text().rpartition(".")
    if name not in _DEPTHS or (module and not (package and module.startswith(package))):
        raise value.unsupported(f"the network {value.raw!r}")
    return name


def _stages(features: list[int], kernels: Value, strides: Value, depths: Value, rank: int) -> tuple[Stage, ...]:
    def sizes(value: Value) -> list[Shape]:
        return [tuple(size.whole(1, 31) for size in each.repeated(rank)) for each in value.repeated(len(features))]

    stages = tuple(map(Stage, features, sizes(kernels), sizes(strides), _depths(depths, len(features))))
    if any(size % 2 == 0 for stage in stages for size in stage.kernel):
        raise kernels.error("odd sizes")
    if max(stages[0].stride) > 1:
        raise strides.unsupported("a first stage with a stride")
    return stages


def _depths(value: Value, count: int) -> tuple[int, ...]:
    return tuple(each.whole(1, MAX_DEPTH) for each in value.repeated(count))


def _normalization(given: Value, rank: int) -> Normalization:
    is_batch = _layer(given.get("norm_op"), f"InstanceNorm{rank}d", f"BatchNorm{rank}d").startswith("Batch")
    settings = _settings(given.get("norm_op_kwargs", None), {"eps", "affine", "momentum", "track_running_stats"})
    running = settings.get("track_running_stats", is_batch)
    if is_batch and not running.flag():
        raise running.unsupported("a batch norm without running statistics")
    epsilon = settings.get("eps", 1e-5).number(positive=True)
    return Normalization(running.flag(), epsilon, settings.get("affine", is_batch).flag())


def _slope(given: Value) -> float:
    is_leaky = _layer(given.get("nonlin"), "LeakyReLU", "ReLU") == "LeakyReLU"
    settings = _settings(given.get("nonlin_kwargs", None), {"inplace", "negative_slope"} if is_leaky else {"inplace"})
    return settings.get("negative_slope", 0.01).number() if is_leaky else 0.0


def _layer(value: Value, *names: str) -> str:
    path = value.raw if isinstance(value.raw, str) else ""
    if not path.startswith("torch.nn.") or (name := path.rpartition(".")[2]) not in names:
        raise value.unsupported(f"the layer {path or None!r} in place of {' or '.join(names)}")
    return name


def _settings(value: Value, known: set[str]) -> Value:
    value = Value({}, value.file, value.place) if value.raw is None else value
    _check_keys(value, known)
    return value


def _check_keys(value: Value, known: set[str]) -> None:
    for key, member in value.members().items():
        if key not in known and not (key in _ONLY_DEFAULTS and member.raw is _ONLY_DEFAULTS[key]):
            raise member.unsupported(f"the setting {key!r}")

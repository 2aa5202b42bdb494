"""The resampling functions that plans name, with their settings."""

from collections.abc import Collection, Mapping

from voxc_runtime._toolchain import TORCH_MODES, Resampling

from .values import Value

_SPLINES, _TORCH, _NOTHING = "resample_data_or_seg_to_shape", "resample_torch_fornnunet", "no_resampling_hack"
_THRESHOLD = "separate_z_anisotropy_threshold"


def read_resamplers(configuration: Value) -> tuple[Resampling, Resampling] | None:
    """The image's and the scores'. None where the scan keeps its grid, so that the scores do too."""
    if configuration.get("resampling_fn_data").text() == _NOTHING:
        return None
    return _resampler(configuration, "data", 5), _resampler(configuration, "probabilities", 1)


def check_label_resampler(configuration: Value) -> None:
    """A cascade's labels are resampled as its scores are, which nnU-Net's planners see to."""
    if (resamplers := read_resamplers(configuration)) and _resampler(configuration, "seg", 1) != resamplers[1]:
        raise configuration.get("resampling_fn_seg").unsupported("a cascade that resamples labels unlike its scores")


def _resampler(configuration: Value, what: str, highest_order: int) -> Resampling:
    function = configuration.get(f"resampling_fn_{what}").supported("resampling function", _SPLINES, _TORCH)
    given = configuration.get(f"resampling_fn_{what}_kwargs")
    if given.get("is_seg", what == "seg").raw != (what == "seg"):
        raise given.unsupported("the setting 'is_seg' for resampling")
    if function == _TORCH:
        defaults = {"mode": "linear", "aniso_axis_mode": "nearest-exact", "force_separate_z": None, _THRESHOLD: 3}
        *modes, apart, threshold = _settings(given, defaults, ("num_threads", "device", "memefficient_seg_resampling"))
        orders, torch_modes = [1, 1], tuple(map(_torch_mode, modes))
    else:
        defaults = {"order": 3, "order_z": 0, "force_separate_z": False, _THRESHOLD: 3}
        *splines, apart, threshold = _settings(given, defaults, ())
        for order in splines:
            if order.whole(0, 5) > highest_order:
                raise order.unsupported(f"splines of order {order.raw} for the {what}")
        orders, torch_modes = [order.whole(0) for order in splines], None
    separate = None if apart.raw is None else apart.flag()
    return Resampling(orders[0], orders[1], separate, threshold.number(positive=True), torch_modes)


def _settings(given: Value, defaults: Mapping[str, object], immaterial: Collection[str]) -> list[Value]:
    for key, member in given.members().items():
        if key not in (*defaults, *immaterial, "is_seg"):
            raise member.unsupported(f"the setting {key!r} for resampling")
    return [given.get(key, default) for key, default in defaults.items()]


def _torch_mode(mode: Value) -> str:
    return "linear" if mode.raw in ("bilinear", "trilinear") else mode.supported("mode of resampling", *TORCH_MODES)

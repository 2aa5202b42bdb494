"""voxc: a tensor compiler for 3D networks.

Its public names are `compile`, `compile_op`, `tune`, `ops`, `torch` and `VoxcError`.
"""

import importlib
import os
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

try:
    from voxc_runtime import Module, VoxcError
except ImportError as _error:
    if _error.name != "voxc_runtime":
        raise
    raise ImportError(
        "the files of voxc_runtime are gone: voxc-runtime installs them too, and removing it took them away; "
        "run `pip install --force-reinstall --no-deps .` in voxc's source folder"
    ) from None

from . import ops, pipeline, tasks
from .frontend.definitions.registry import find_operator as _find_operator
from .options import Options as _Options

if TYPE_CHECKING:
    import onnx
    from torch import nn

__all__ = ["VoxcError", "compile", "compile_op", "ops", "tune"]


def compile(
    model: "str | os.PathLike[str] | onnx.ModelProto | nn.Module",
    target: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = "host",
    input_shapes: Mapping[str, Sequence[int | str]] | None = None,
    records: str | os.PathLike[str] | None = None,
    *,
    system: str | Sequence[str] | None = None,
    typical_shapes: Mapping[str, Sequence[int]] | None = None,
    assume_any_size: bool = False,
    example_inputs: Sequence[Any] | None = None,
    folds: Sequence[int | str] | int | str | None = None,
    checkpoint: str | None = None,
    recipe: str | os.PathLike[str] | None = None,
    orient: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    configuration: str | Sequence[str] | None = None,
    precision: str = "float32",
    algorithm: str = "auto",
    dump: str | os.PathLike[str] | None = None,
    cc: str | None = None,
    dpu_library: str | os.PathLike[str] | None = None,
) -> Module:
    """Compile a model into a module that can be called, or saved.

    Args:
        model: An ONNX model, a `torch.nn.Module`, or the path of an ONNX or TorchScript file, of a trained nnU-Net
            folder, a MONAI bundle or an operator's TOML file. Or a task, which only `voxc_runtime.segment` runs: its
            TOML file, an nnU-Net's data set or exported zip, or a name such as "totalsegmentator:total".
        target: "host", "cuda" for this machine's GPU, a name that `voxc targets` lists, or the path of a target's TOML.
            Or a list of processors and GPUs, of which the runtime takes the best that fits.
        system: What the module runs on: "linux", "windows", "macos", or a list of those. By default, this one.
        input_shapes: By input name, for dimensions that the model leaves open. A PyTorch module needs them all.
            A name in place of a size, as in ("N", 1, "D", "H", "W"), leaves it open until the call. One name is one
            size.
        records: A file that `tune` wrote. "none" ignores the shipped records too.
        typical_shapes: By input name, the shapes to be fastest at, where sizes are open.
        assume_any_size: Lets a name open an axis that an ONNX file fixes. The exporter may have built that size into
            the network, so give it only for one that is known to be the same at any size.
        example_inputs: For a PyTorch module, in place of `input_shapes`: the arguments of its `forward`, which may be
            lists, tuples and dicts of tensors. Those tensors, in order, are the module's inputs. `input_shapes` may
            then name open axes of them, and the examples are the typical shapes.
        folds: Those of an nnU-Net folder that the module averages, as (0, 1), or "all" for fold_all. By default, every
            numbered one.
        checkpoint: The name of the file in each fold; "checkpoint_final.pth" by default.
        recipe: For any other model, a TOML file that says how `voxc_runtime.segment` prepares a scan for it.
        orient: The orientation of the files that the model was trained on, as "RAS". The module's recipe keeps it,
            and turns every scan to it.
        weights: The folder of TotalSegmentator's weights. By default, where it keeps them.
        configuration: Those of an nnU-Net's data set or zip, as "3d_fullres"; several are an ensemble. By default,
            what its inference_information.json found best.
        precision: "float16" or "bfloat16" lets a float32 model compute in that, where it is faster: on a GPU. The
            inputs and outputs keep their dtype.
        algorithm: "direct" avoids Winograd's algorithm: it is slower, and rounds less.
        dump: A folder that gets each stage of the compiler's work.
        cc: A C compiler that links the module, in place of the one that comes with voxc.
        dpu_library: For a DPU target, your build of its routines, a .a or a .so. By default, a functional model.
    """
    if example_inputs is not None:
        from .frontend.models import with_examples

        model, input_shapes = with_examples(model, input_shapes, typical_shapes, example_inputs), None
    options = _Options(target, records, algorithm, dump, cc, dpu_library, system=system, precision=precision)
    return tasks.compile_any(
        model,
        input_shapes,
        options,
        typical_shapes=typical_shapes,
        assume_any_size=assume_any_size,
        folds=folds,
        checkpoint=checkpoint,
        recipe=recipe,
        orient=orient,
        weights=weights,
        configuration=configuration,
    )


def tune(
    model: "str | os.PathLike[str] | onnx.ModelProto | nn.Module",
    output: str | os.PathLike[str],
    target: str | os.PathLike[str] = "host",
    input_shapes: Mapping[str, Sequence[int | str]] | None = None,
    *,
    typical_shapes: Mapping[str, Sequence[int]] | None = None,
    assume_any_size: bool = False,
    example_inputs: Sequence[Any] | None = None,
    precision: str = "float32",
    threads: int | None = None,
    trials: int | None = None,
    time_limit: float | None = None,
    plot: str | os.PathLike[str] | None = None,
    tracker: str | None = None,
    key: str | None = None,
) -> list[dict[str, Any]]:
    """Search for the fastest template and knobs of each kernel, for `voxc.compile(records=output)`.

    Args:
        model: As for `compile`.
        output: The file of records. If it exists, the run resumes from it.
        target: As for `compile`.
        input_shapes: As for `compile`.
        typical_shapes: As for `compile`. Open sizes are tuned at these.
        assume_any_size: As for `compile`.
        example_inputs: As for `compile`.
        precision: As for `compile`. Each precision has records of its own.
        threads: To time with; all of the measuring machine's by default.
        trials: How many candidates the file should hold for this model. By default 32 for each kernel, or as many
            as fit in the time limit.
        time_limit: Seconds.
        plot: An image file that gets the curve of the model's time against trials.
        tracker: "HOST:PORT" of TVM's RPC tracker, to measure on the machines that run `voxc serve`.
        key: Which of the tracker's servers to use.

    Returns:
        For each distinct kernel: name, operator, shape, calls, trials, template, knobs, default_seconds and
        tuned_seconds. The times are None where the kernel was not measured.
    """
    from voxc_runtime._toolchain import unpinned

    from .autotune import session

    if example_inputs is not None:
        from .frontend.models import with_examples

        model, input_shapes = with_examples(model, input_shapes, typical_shapes, example_inputs), None
    budget: dict[str, Any] = {"threads": threads, "trials": trials, "time_limit": time_limit}
    machines: dict[str, Any] = {"tracker": tracker, "key": key}
    sizes: dict[str, Any] = {"typical_shapes": typical_shapes, "assume_any_size": assume_any_size}
    with unpinned():  # XGBoost's OpenMP may have pinned this thread
        return session.tune(
            model, output, target, input_shapes, precision=precision, plot=plot, **sizes, **budget, **machines
        )


def __getattr__(name: str) -> ModuleType:
    """`voxc.torch` imports PyTorch, so it waits for its first use."""
    if name == "torch":
        return importlib.import_module(".torch", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def compile_op(
    name: str,
    /,
    *args: Any,
    target: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = "host",
    system: str | Sequence[str] | None = None,
    dtype: str = "float32",
    records: str | os.PathLike[str] | None = None,
    precision: str = "float32",
    algorithm: str = "auto",
    dump: str | os.PathLike[str] | None = None,
    cc: str | None = None,
    dpu_library: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> Module:
    """Compile one operator of `voxc.ops` into a module that takes its arrays, in order.

    The arguments are the operator's. Of an array only the shape, dtype and layout count, and a shape may stand for a
    planar array of `dtype`. The other options are those of `compile`.
    """
    build = _find_operator(name).apply(args, kwargs, dtype)
    options = _Options(target, records, algorithm, dump, cc, dpu_library, system=system, precision=precision)
    return pipeline.compile_graph(build.graph(), options)

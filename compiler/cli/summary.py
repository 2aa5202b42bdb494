"""What `voxc inspect` says of a module."""

from collections.abc import Mapping
from typing import Any

from voxc_runtime._toolchain import Recipe, format_shape, print_table, say, system_of, variant_names, why_unfit

_SIZES = {
    "weights_bytes": "weights",
    "packed_bytes": "packed weights",
    "arena_bytes": "arena",
    "scratch_bytes": "scratch for each thread",
}
_FACTS = ("format_version", "compiler_version", "target", "features", "inputs", "outputs", *_SIZES, "kernels")
_DPU_FACTS = ("dpu_library", "offloaded_share", "placement")


def summarize(manifest: Mapping[str, Any]) -> dict[str, Any]:
    return {key: manifest[key] for key in _FACTS} | {
        **{key: manifest[key] for key in _DPU_FACTS if key in manifest},
        **({"folds": _folds(manifest)} if "folds" in manifest else {}),
        **{key: manifest[key] for key in ("recipe", "sizes") if key in manifest},
        "precision": _precision(manifest),
        "runs_here": not why_unfit(manifest),
        "system": system_of(manifest),
        "variants": [variant["target"] for variant in manifest["variants"]],
        "variant_systems": list(map(system_of, manifest["variants"])),
    }


def print_target(manifest: Mapping[str, Any]) -> None:
    unfit = why_unfit(manifest)
    say(f"Module format {manifest['format_version']}, compiled by voxc {manifest['compiler_version']}")
    say(f"Target: {manifest['target']} ({f'does not run here: it {unfit}' if unfit else 'runs here'})")
    say(f"Precision: {_precision(manifest)}")
    if len(names := variant_names(manifest["variants"])) > 1:
        say(f"Variants: {', '.join(names)}; the first that the machine runs is loaded")


def print_summary(manifest: Mapping[str, Any]) -> None:
    print_target(manifest)
    if folds := _folds(manifest):
        say(f"Folds: {', '.join(folds)}" + "; they are averaged, and each has the weights below" * (len(folds) > 1))
    say("Memory: " + ", ".join(f"{label} {format_bytes(manifest[key])}" for key, label in _SIZES.items()))
    for role in ("input", "output"):
        for port in manifest[role + "s"]:
            say(f"{role.title()} {port['name']}: {format_shape(port.get('open_shape', port['shape']))} {port['dtype']}")
    if "sizes" in manifest:
        print_open_sizes(manifest)
        say("The arena above and the kernels below are at those sizes.")
    if "recipe" in manifest:
        say("Recipe:")
        for name, text in Recipe.from_json(manifest["recipe"]).describe():
            say(f"  {name}: {text}")
    say()
    rows = (
        [
            kernel["name"],
            kernel["operator"],
            format_shape(kernel["shape"]),
            f"{kernel['flops'] / 1e6:,.1f}" if kernel["flops"] else "",
            kernel["template"],
            "record" if kernel.get("tuned") else "default",
            " ".join(f"{knob}={_knob_text(value)}" for knob, value in kernel["knobs"].items()),
        ]
        for kernel in manifest["kernels"]
    )
    print_table(["kernel", "operator", "shape", "MFLOP", "template", "from", "knobs"], rows, ["MFLOP"])
    if "placement" in manifest:
        say()
        places = ([own["name"], own["operator"], own["device"], own["reason"] or ""] for own in manifest["placement"])
        print_table(["name", "operator", "runs on", "why"], places)
        print_offloading(manifest)


def print_open_sizes(manifest: Mapping[str, Any]) -> None:
    sizes = manifest["sizes"]["typical"]
    say(f"Open sizes, and their typical values: {', '.join(f'{name}={size}' for name, size in sizes.items())}")


def print_offloading(manifest: Mapping[str, Any]) -> None:
    if "placement" not in manifest:
        return
    devices = [own["device"] for own in manifest["placement"]]
    share = f"{manifest['offloaded_share']:.1%} of the multiplications"
    say(f"On the DPU: {devices.count('dpu')} of {len(devices)} operator(s), with {share}")
    if (library := manifest["dpu_library"]) == "functional model":
        library = "voxc's functional model, which computes on the host; for a real DPU, compile with --dpu-library"
    say(f"DPU routines: {library}")


def format_bytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 100_000 else f"{size / 1e3:.1f} kB"


def _precision(manifest: Mapping[str, Any]) -> str:
    """Without a precision, a module computes in the model's own dtype."""
    dtypes = [port["dtype"] for port in manifest["outputs"] + manifest["inputs"]]
    return str(manifest.get("precision") or next((dtype for dtype in dtypes if "float" in dtype), dtypes[0]))


def _folds(manifest: Mapping[str, Any]) -> list[str]:
    return [fold["name"] for fold in manifest.get("folds", ())]


def _knob_text(value: object) -> str:
    return "x".join(map(str, value)) if isinstance(value, list) else str(value)

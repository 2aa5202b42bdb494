"""Unpacks a module into a folder, with a header that describes it, for programs in C and C++."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from voxc_runtime import VoxcError
from voxc_runtime._toolchain import Contents, Manifest, check_apart, system_of, user_path, whole_file

from .link import support_source

HEADER = "voxc_model.h"
_SIGNATURE = "/* Written by `voxc export`."


def export_module(module_file: Path, folder: Path) -> list[str]:
    """Loads no code, and replaces no file until all have been written. Gives their names."""
    contents = Contents.on_disk(module_file)
    if "task" in contents.manifest:
        raise VoxcError(f"{module_file} is a task, which the C interface does not run; compile and export each model")
    if len(folds := contents.manifest.get("folds", [])) > 1:
        raise VoxcError(
            f"{module_file} is the mean of {len(folds)} folds, and the C interface runs one; "
            f"compile and export each fold alone, as with --folds {folds[0]['name']}, and average their outputs"
        )
    members = list(contents.manifest["files"])
    for name in members:
        if not re.fullmatch(r"\w[\w.+-]*", name, re.ASCII):
            raise VoxcError(f"{module_file} holds {name!r}, which is not a plain file name; compile the model again")
        contents.check(name)
    headers = {"voxc.h": support_source("voxc.h"), HEADER: _header(contents.manifest)}
    check_apart([folder / name for name in (*members, *headers)], [user_path(module_file)])
    _check_only_exported_files_are_replaced(folder, members)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise VoxcError(f"cannot make the folder {folder}: {error.strerror}; export to another") from error
    with contextlib.ExitStack() as stack:
        for name in (*members, *headers):
            file = stack.enter_context(whole_file(folder / name))
            file.writelines([headers[name].encode()] if name in headers else contents.chunks(name))
            file.flush()
    return [*members, *headers]


def _check_only_exported_files_are_replaced(folder: Path, members: Iterable[str]) -> None:
    """An earlier export's header names its files."""
    earlier = _text(folder / HEADER)
    is_export = earlier.startswith(_SIGNATURE)
    is_ours = {name: is_export and _string(name) in earlier for name in members}
    is_ours |= {HEADER: is_export, "voxc.h": is_export or _text(folder / "voxc.h") == support_source("voxc.h")}
    for name, is_replaceable in is_ours.items():
        if not is_replaceable and os.path.lexists(folder / name):
            raise VoxcError(f"{folder / name} is not from an earlier export, so it is kept; export to another folder")


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def _header(manifest: Manifest) -> str:
    # A program that takes the first has its arrays on the host, or else a GPU that it has not asked about.
    variants = sorted(manifest["variants"], key=lambda variant: variant.get("capability", 0))
    lists = "".join(
        f"static const char *const voxc_{key}_{number}[] = {_strings(variant[key])};\n"
        for number, variant in enumerate(variants)
        for key in ("features", "bundled")
    )
    rows = "".join(
        f"    {{{', '.join(_string(variant[key]) for key in ('target', 'library', 'pool', 'weights'))}, "
        f"voxc_features_{number}, voxc_bundled_{number}, "
        f"{_string(system_of(variant))}, {_string(variant['architecture'])}}},\n"
        for number, variant in enumerate(variants)
    )
    return f"""\
{_SIGNATURE} Shapes and sizes are in each library's voxc_description. Lists end with NULL. */
#ifndef VOXC_MODEL_H
#define VOXC_MODEL_H

{support_source("variant.h")}
static const char *const voxc_input_names[] = {_strings(port["name"] for port in manifest["inputs"])};
static const char *const voxc_output_names[] = {_strings(port["name"] for port in manifest["outputs"])};

/* Why a module with open sizes may refuse some, by the number that voxc_describe gives. */
static const char *const voxc_size_reasons[] = {_strings(manifest["sizes"]["reasons"] if "sizes" in manifest else ())};

{lists}static const VoxcVariant voxc_variants[] = {{
{rows}}};

/* The best variant that this machine runs, or NULL if it runs none. */
static inline const VoxcVariant *voxc_choose_variant(void) {{
    for (size_t index = 0; index < sizeof voxc_variants / sizeof *voxc_variants; index++)
        if (voxc_runs_here(&voxc_variants[index])) return &voxc_variants[index];
    return NULL;
}}

#endif
"""


def _strings(texts: Iterable[str]) -> str:
    return "{" + ", ".join([*map(_string, texts), "NULL"]) + "}"


def _string(text: str) -> str:
    """Octal escapes for all but plain characters, so that no name becomes code, a comment or a trigraph."""
    data = text.encode(errors="backslashreplace")
    return '"' + re.sub(rb"[^\w .:+-]", lambda match: b"\\%03o" % match[0][0], data).decode() + '"'

"""The text of what `voxc export` writes beside a module's files: C headers, and a CMake package."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from voxc_runtime._toolchain import Manifest, system_of

from .link import support_source

SIGNATURE = "Written by `voxc export`."
Variant = Mapping[str, Any]


def plain_header(manifest: Manifest) -> str:
    # A program that takes the first has its arrays on the host, or else a GPU that it has not asked about.
    variants = sorted(manifest["variants"], key=lambda variant: variant.get("capability", 0))
    return f"""\
/* {SIGNATURE} Shapes and sizes are in each library's voxc_description. Lists end with NULL. */
#ifndef VOXC_MODEL_H
#define VOXC_MODEL_H

#include "voxc.h"

{support_source("variant.h")}
{_tables("voxc", manifest, variants)}
/* The best variant that this machine runs, or NULL if it runs none. */
static inline const VoxcVariant *voxc_choose_variant(void) {{
    for (size_t index = 0; index < sizeof voxc_variants / sizeof *voxc_variants; index++)
        if (voxc_runs_here(&voxc_variants[index])) return &voxc_variants[index];
    return NULL;
}}

#endif
"""


def named_header(name: str, manifest: Manifest, folds: Sequence[Sequence[Variant]]) -> str:
    """It needs no other file, so that models which were exported at different times may share a folder."""
    shared = "\n".join(map(support_source, ("voxc.h", "variant.h", "loader.h", "wrapper.h")))
    return f"""\
/* {SIGNATURE} The model `{name}` is at the end, after what all models share. */
#ifndef VOXC_EXPORT_{name}
#define VOXC_EXPORT_{name}

{shared}
{_tables(name, manifest, [variant for variants in folds for variant in variants])}
static const VoxcExport {name}_export = {{
    {name}_input_names, {name}_output_names, {name}_size_reasons, {name}_variants, {len(folds[0])}, {len(folds)}}};

/* Each of these gives NULL or 0 if it fails, and then `error`, which may be NULL, says why. */

/* `folder` holds the files whose names start with "{name}-". */
static inline VoxcModel *{name}_open(const char *folder, int32_t threads, VoxcError *error) {{
    return voxc_open_model(&{name}_export, folder, threads, error);
}}

/* The outputs for inputs of these shapes. Release it with voxc_free. */
static inline VoxcDescription *{name}_describe(const VoxcModel *model, const DLTensor *inputs, VoxcError *error) {{
    return voxc_describe_fold(model, model->folds, inputs, error);
}}

/* The arrays may have any strides. Calls at the same time each need a workspace. */
static inline int {name}_run(const VoxcModel *model, const DLTensor *inputs, const DLTensor *outputs,
    VoxcWorkspace *workspace, VoxcError *error) {{
    return voxc_run_model(model, inputs, outputs, workspace, error);
}}

static inline void {name}_close(VoxcModel *model) {{ voxc_close_model(model); }}

#ifdef __cplusplus
namespace {name} {{
struct Model : ::voxc::Model {{
    /* 0 threads are as many as the machine has. */
    explicit Model(int threads = 0, const ::std::filesystem::path &folder = ::voxc::program_folder())
        : ::voxc::Model(&{name}_export, threads, folder) {{}}
}};
}} // namespace {name}
#endif

#endif
"""


def cmake_package(name: str, files: Iterable[str]) -> str:
    listed = "".join(f'\n    "${{CMAKE_CURRENT_LIST_DIR}}/{file}"' for file in files)
    return f"""\
# {SIGNATURE}
if(NOT TARGET {name}::{name})
    find_package(Threads REQUIRED)
    add_library({name}::{name} INTERFACE IMPORTED)
    set_target_properties({name}::{name} PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${{CMAKE_CURRENT_LIST_DIR}}")
    target_link_libraries({name}::{name} INTERFACE Threads::Threads ${{CMAKE_DL_LIBS}})
    if(CMAKE_CXX_COMPILER_LOADED)
        target_compile_features({name}::{name} INTERFACE cxx_std_17)
    endif()
endif()

# What a program opens when it runs. Install these beside it.
set({name}_FILES{listed})

# Copies them beside a program of this project whenever that is built.
function({name}_deploy program)
    add_custom_command(TARGET ${{program}} POST_BUILD VERBATIM
        COMMAND "${{CMAKE_COMMAND}}" -E copy_if_different ${{{name}_FILES}} "$<TARGET_FILE_DIR:${{program}}>")
endfunction()
"""


def _tables(prefix: str, manifest: Manifest, variants: Sequence[Variant]) -> str:
    lists = "".join(
        f"static const char *const {prefix}_{key}_{number}[] = {_strings(variant[key])};\n"
        for number, variant in enumerate(variants)
        for key in ("features", "bundled")
    )
    rows = "".join(
        f"    {{{', '.join(c_string(variant[key]) for key in ('target', 'library', 'pool', 'weights'))}, "
        f"{prefix}_features_{number}, {prefix}_bundled_{number}, "
        f"{c_string(system_of(variant))}, {c_string(variant['architecture'])}}},\n"
        for number, variant in enumerate(variants)
    )
    reasons = manifest["sizes"]["reasons"] if "sizes" in manifest else ()
    return f"""\
static const char *const {prefix}_input_names[] = {_strings(port["name"] for port in manifest["inputs"])};
static const char *const {prefix}_output_names[] = {_strings(port["name"] for port in manifest["outputs"])};

/* Why a module with open sizes may refuse some, by the number that voxc_describe gives. */
static const char *const {prefix}_size_reasons[] = {_strings(reasons)};

{lists}static const VoxcVariant {prefix}_variants[] = {{
{rows}}};
"""


def _strings(texts: Iterable[str]) -> str:
    return "{" + ", ".join([*map(c_string, texts), "NULL"]) + "}"


def c_string(text: str) -> str:
    """Octal escapes for all but plain characters, so that no name becomes code, a comment or a trigraph."""
    data = text.encode(errors="backslashreplace")
    return '"' + re.sub(rb"[^\w .:+-]", lambda match: b"\\%03o" % match[0][0], data).decode() + '"'

"""Writes the table through which the runtime launches the job's kernels, and says in the manifest what is there."""

from typing import Any

from ..ir.kernel import item_bytes
from ..ir.program import Job, JobKernel
from .link import support_source

JOB_EXPORTS = ("voxc_job", "voxc_run_trunk")
_VERSION = 1  # of the kernels' arguments


def job_source(job: Job, on_gpu: bool) -> str:
    """It follows the entry functions."""
    rows = "".join(
        f"    {{adapted_{kernel.name}, {len(kernel.extents)}, {{{', '.join(map(str, kernel.extents))}}}}},\n"
        for kernel in job.kernels
    )
    return f"""
{support_source("job.h")}
{"".join(_adapter(kernel, on_gpu) for kernel in job.kernels)}\
static const JobKernel job_kernels[] = {{
{rows}}};

int32_t voxc_job(const VoxcContext *context, int64_t kernel, const int64_t *words) {{
    return launch_job(context, &job_kernels[kernel], words);
}}
"""


def _adapter(kernel: JobKernel, on_gpu: bool) -> str:
    """The last argument is a processor's scratch, or a GPU's context."""
    types = kernel.types if on_gpu else kernel.types[:-1]
    words = "".join(f"({kind})words[{number}], " for number, kind in enumerate(types))
    return f"""\
int32_t kernel_{kernel.name}(int64_t, {", ".join(types)}, void *) LABEL(job_{kernel.name});
static int32_t adapted_{kernel.name}(int64_t task, void *const *words, char *last) {{
    return kernel_{kernel.name}(task, {words}last);
}}

"""


def describe_job(job: Job) -> dict[str, Any]:
    described = {"version": _VERSION, "kernels": [kernel.name for kernel in job.kernels], **job.facts}
    if head := job.head:
        sizes = {"features": head.features.channels, "columns": head.columns, "sample_strides": head.sample_strides}
        described["head"] = {**sizes, "item_bytes": item_bytes(head.features.dtype)}
    return described

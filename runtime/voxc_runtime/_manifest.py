"""What a module file says of itself. docs/modules.md describes the keys."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict


class PortEntry(TypedDict):
    name: str
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: str
    open_shape: NotRequired[Sequence[int | str]]  # the others are then the typical ones


class SizesEntry(TypedDict):
    typical: dict[str, int]
    reasons: list[str]


class FileEntry(TypedDict):
    bytes: int
    sha256: str


class Offloading(TypedDict, total=False):
    dpu_library: str
    offloaded_share: float
    placement: list[dict[str, Any]]


class VariantEntry(Offloading):
    """The code for one target."""

    target: str
    system: NotRequired[str]  # Linux, in modules that are older than the key
    architecture: str
    device: str
    features: Sequence[str]
    capability: NotRequired[int]
    shared_bytes: NotRequired[int]  # the most dynamic shared memory that a block asks for
    cuda_version: NotRequired[int]  # nvcc's: 13000 for 13.0
    precision: NotRequired[str]  # the 16-bit dtype that stands in for some of the model's float32
    library: str
    pool: str
    weights: str
    bundled: list[str]
    weights_bytes: int
    prepare_bytes: int
    packed_bytes: int
    arena_bytes: int
    scratch_bytes: int
    description_bytes: NotRequired[int]
    index_checks: NotRequired[list[str]]  # what each says if it fails
    job: NotRequired[dict[str, Any]]  # of the kernels that label a whole scan
    kernels: list[dict[str, Any]]


class FoldEntry(TypedDict):
    name: str
    variants: list[dict[str, Any]]  # for each of the module's, the keys that this fold has otherwise


class Manifest(TypedDict):
    format_version: int
    compiler_version: str
    inputs: list[PortEntry]
    outputs: list[PortEntry]
    variants: list[VariantEntry]
    files: dict[str, FileEntry]
    folds: NotRequired[list[FoldEntry]]
    recipe: NotRequired[dict[str, Any]]
    score_kinds: NotRequired[dict[str, str]]  # "logits" or "probabilities", for each output where the graph shows it
    sizes: NotRequired[SizesEntry]
    task: NotRequired[dict[str, Any]]  # then there are no ports, and the variants only say where the models run
    models: NotRequired[dict[str, "Manifest"]]


class FlatManifest(Manifest, VariantEntry):
    """With one of its variants merged in."""

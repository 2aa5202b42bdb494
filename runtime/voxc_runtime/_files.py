"""The module file: a zip of a manifest, libraries and weights."""

import contextlib
import hashlib
import io
import json
import operator
import os
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, BinaryIO

from ._cuda.gpus import card_of, why_card_unfit
from ._errors import ArgumentError, VoxcError
from ._manifest import FlatManifest, Manifest
from ._system.files import HeldFile, copy_mode, file_to_be_named, replace_file, write_remedy
from ._system.host import why_unfit

FORMAT_VERSION = 3
MAX_UNPACKED_BYTES = 16 << 30

FilePath = str | os.PathLike[str]

_CHECKPOINT = "a PyTorch checkpoint, whose model must first be exported with torch.onnx.export"
_MANIFEST = "manifest.json"
_MANIFEST_CHECKSUM = "manifest.sha256"
MODULE_MEMBERS = frozenset({_MANIFEST, _MANIFEST_CHECKSUM})  # no other kind of zip has both
_MAX_MANIFEST_BYTES = 256 << 20
_CHUNK_BYTES = 1 << 20
# What zipfile and json raise, between them, on bytes that have been altered.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, OverflowError, RuntimeError, ValueError)


@dataclass(frozen=True)
class Contents:
    """A manifest and the files that it lists, which are checked whenever they are read."""

    label: str  # for messages
    manifest: Manifest
    open_file: Callable[[str], IO[bytes]]
    gpu: int | None = None  # the number of the one to load on, if not the current one

    @classmethod
    def in_memory(cls, manifest: Mapping[str, Any], files: Mapping[str, bytes]) -> "Contents":
        listed = {
            name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in files.items()
        }
        # Through JSON, so that it is the same before saving as after loading.
        text = json.dumps({"format_version": FORMAT_VERSION, **manifest, "files": listed}, default=operator.index)
        return cls("the module", json.loads(text), lambda name: io.BytesIO(files[name]))

    @classmethod
    def on_disk(cls, path: FilePath) -> "Contents":
        """The file stays open in place of a copy in memory. It may be moved, replaced or deleted meanwhile."""
        label = _path_text(path)
        archive = _open_archive(label)
        with _reading(label):
            text = _read_at_most(archive, _MANIFEST, _MAX_MANIFEST_BYTES)
            manifest = json.loads(text)
            version = manifest.get("format_version") if isinstance(manifest, dict) else None
            if not isinstance(version, int):
                raise VoxcError(_not_a_module(label, "a zip archive of another kind"))
            if not 1 <= version <= FORMAT_VERSION:
                raise VoxcError(
                    f"{label} has module format {version}, and this voxc_runtime reads 1 to {FORMAT_VERSION}; "
                    "upgrade voxc_runtime, or compile the model again with this version of voxc"
                )
            if _read_at_most(archive, _MANIFEST_CHECKSUM, 64) != hashlib.sha256(text).hexdigest().encode():
                raise ValueError(f"{_MANIFEST} does not match its checksum")
            check_unpacked_size(sum(listed["bytes"] for listed in manifest["files"].values()), label)
        return cls(label, manifest, archive.open)

    def __reduce__(self) -> tuple[Any, ...]:
        """By value, for a worker that cannot see the file."""
        return Contents.in_memory, (self.manifest, {name: self.read(name) for name in self.manifest["files"]})

    def flat_manifest(self) -> FlatManifest:
        """The manifest with one variant merged in: the first that this machine runs, or else the first."""
        variants = self.manifest["variants"]
        fitting = [variant for variant in variants if not why_unfit(variant)]
        if len(fitting) > 1 and fitting[0]["device"] == "cuda":  # only a choice is worth starting the driver
            card = card_of(self.gpu)
            usable = [each for each in fitting if each["device"] != "cuda" or not why_card_unfit(each, card)]
            fitting = usable or fitting[-1:]  # whose load then says why even that one does not fit
        return {**self.manifest, **(fitting or variants)[0]}

    def of_fold(self, index: int) -> "Contents":
        """A module of that fold alone, over the same files."""
        fold = self.manifest["folds"][index]
        variants = [{**variant, **own} for variant, own in zip(self.manifest["variants"], fold["variants"])]
        names = {name for each in variants for name in _members(each)}
        files = {name: listed for name, listed in self.manifest["files"].items() if name in names}
        folds = [{"name": fold["name"], "variants": [{} for _ in variants]}]
        manifest: Any = {**self.manifest, "variants": variants, "files": files, "folds": folds}
        return replace(self, manifest=manifest)

    def of_model(self, name: str) -> "Contents":
        """One of a task's models. It finds its files by their checksums, since several models may share one."""
        manifest = self.manifest["models"][name]
        stored = {listed["sha256"]: file for file, listed in self.manifest["files"].items()}
        return replace(
            self, manifest=manifest, open_file=lambda file: self.open_file(stored[manifest["files"][file]["sha256"]])
        )

    def chunks(self, name: str) -> Iterator[bytes]:
        """Trust none of them until the last has come."""
        digest = hashlib.sha256()
        with _reading(self.label), self.open_file(name) as file:
            listed = self.manifest["files"][name]
            left = listed["bytes"]
            while chunk := file.read(min(left, _CHUNK_BYTES)):
                digest.update(chunk)
                left -= len(chunk)
                yield chunk
            if left or file.read(1) or digest.hexdigest() != listed["sha256"]:
                raise ValueError(f"{name} does not match its checksum")

    def check(self, name: str) -> None:
        for _ in self.chunks(name):
            pass

    def read(self, name: str) -> bytes:
        return b"".join(self.chunks(name))

    def save(self, path: FilePath) -> None:
        text = json.dumps(self.manifest, indent=1).encode()
        with whole_file(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_member(_MANIFEST), text)
            archive.writestr(_member(_MANIFEST_CHECKSUM), hashlib.sha256(text).hexdigest())
            for name, listed in self.manifest["files"].items():
                with archive.open(_member(name, listed["bytes"]), "w") as member:
                    for chunk in self.chunks(name):
                        member.write(chunk)


def _members(variant: Mapping[str, Any]) -> list[str]:
    return [variant["library"], variant["pool"], variant["weights"], *variant["bundled"]]


def check_unpacked_size(size: int, label: str) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise VoxcError(
            f"{label} takes {size:,} bytes unpacked, and the limit is {MAX_UNPACKED_BYTES:,}; "
            "split the model, and compile each part"
        )


def read_manifest(path: FilePath) -> FlatManifest:
    """Checks the whole file, and loads no code."""
    contents = Contents.on_disk(path)
    for name in contents.manifest["files"]:
        contents.check(name)
    return contents.flat_manifest()


@contextlib.contextmanager
def whole_file(path: FilePath) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only if the block ends well."""
    label = _path_text(path)
    try:
        if label.endswith((os.sep, "/")) or (os.path.exists(label) and not os.path.isfile(label)):
            with open(label, "wb") as file:  # a pipe or a device must not be replaced, and a folder is an error
                yield file
            return
        final = os.path.realpath(label)  # a link keeps pointing where it did
        if os.path.exists(final):
            os.close(os.open(final, os.O_WRONLY))  # a rename would override a file's write protection
        partial = os.path.join(os.path.dirname(final), f".voxc-{os.urandom(8).hex()}.partial")
        try:
            with file_to_be_named(partial) as file:
                with contextlib.suppress(OSError):  # no such file yet, or a file system without modes
                    copy_mode(final, file)
                yield file
                file.flush()
                os.fsync(file.fileno())
            replace_file(partial, final)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(partial)
    except OSError as error:
        raise VoxcError(f"cannot write {label}: {error.strerror or error}; {write_remedy(error)}") from error


def user_path(path: FilePath) -> Path:
    """With `~` expanded. As in a shell, `~name` stays as it is where there is no such user; pathlib would raise."""
    return Path(os.path.expanduser(path))


def _path_text(path: FilePath) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"expected the path of a file, not a value of type {type(path).__name__}")
    if not os.fspath(path):
        raise ArgumentError("the path is empty; name a file")
    return os.path.expanduser(os.fsdecode(path))


def _member(name: str, size: int = 0) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name)  # stored, and dated 1980, so that one module is always the same bytes
    member.create_system = 3  # Unix, wherever it is written
    member.external_attr = (stat.S_IFREG | 0o644) << 16
    member.file_size = size  # decides whether it needs zip64
    return member


def _open_archive(path: str) -> zipfile.ZipFile:
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise VoxcError(_not_a_module(path, "a folder" if os.path.isdir(path) else "a pipe or a device"))
        with open(path, "rb") as file:
            start = file.read(64)
    except OSError as error:
        raise VoxcError(f"cannot read {path}: {error.strerror}; check the path of the module") from error
    if not start:
        raise VoxcError(f"{path} is empty; copy it again, or compile the model again")
    if start.startswith(b"version https://git-lfs"):
        raise VoxcError(f"{path} is a Git LFS pointer, not the module itself; fetch that with `git lfs pull`")
    if not start.startswith(b"PK"):
        kinds = {".onnx": "an ONNX model", ".pt": _CHECKPOINT, ".pth": _CHECKPOINT}
        raise VoxcError(_not_a_module(path, kinds.get(os.path.splitext(path)[1].lower(), "some other kind of file")))
    with _reading(path):
        archive = zipfile.ZipFile(HeldFile(path))
    if _MANIFEST not in archive.namelist():
        is_checkpoint = any(name.endswith("data.pkl") for name in archive.namelist())
        raise VoxcError(_not_a_module(path, _CHECKPOINT if is_checkpoint else f"a zip archive with no {_MANIFEST}"))
    return archive


def _read_at_most(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    if (size := archive.getinfo(name).file_size) > limit:
        raise ValueError(f"{name} takes {size:,} bytes unpacked, and the limit is {limit:,}")
    with archive.open(name) as file:
        return file.read(size)


def _not_a_module(path: str, kind: str) -> str:
    return f"{path} is not a voxc module: it is {kind}; give the .voxc file that `voxc compile` writes"


@contextlib.contextmanager
def _reading(label: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        detail = str(error) or type(error).__name__
        raise VoxcError(
            f"{label} is damaged or incomplete ({detail}); copy it again, or compile the model again"
        ) from error

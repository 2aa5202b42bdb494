"""What nnU-Net makes of several trainings: cascades and ensembles, in a data set's folder or in an exported zip."""

import contextlib
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import KeepLargest, Part, Refines, Stage, Task, check_unpacked_size

from ..nnunet.folder import Folds, read_cascade
from ..nnunet.postprocessing import read_postprocessing
from ..nnunet.values import Value
from .plan import Plan, Source

INFORMATION = "inference_information.json"

_PLANS = ("plans.json", "plans.pkl")
_NEEDED = (".json", ".pkl", ".pth", ".model")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, NotImplementedError)


def is_export(path: Path) -> bool:
    """Whether it is a zip of trained folders."""
    if path.suffix.lower() != ".zip" or not path.is_file():
        return False
    with _opened(path) as archive:
        return any(PurePosixPath(name).name in _PLANS for name in archive.namelist())


def unpack(path: Path, folder: Path) -> None:
    """Just the files that voxc reads. zipfile keeps every name inside the folder."""
    with _opened(path) as archive:
        members = [each for each in archive.infolist() if each.filename.endswith(_NEEDED)]
        check_unpacked_size(sum(member.file_size for member in members), str(path))
        archive.extractall(folder, members)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except VoxcError:
        raise
    except _DAMAGE as error:
        raise VoxcError(f"{path} is not a whole zip archive ({error}); copy it again") from error
    except OSError as error:
        raise VoxcError(f"cannot unpack {path}: {error.strerror}; check the file, and the room in TMPDIR") from error


def of_results(
    root: Path, label: Path, configuration: str | Sequence[str] | None, folds: Folds | None, checkpoint: str | None
) -> Plan | Source:
    """The configurations that are named, or else nnU-Net's best, or else the only one. `label` is for messages."""
    trained = sorted({path.parent.parent for path in root.rglob("fold_*/*") if _has_plans(path.parent.parent)})
    found = list(root.rglob(INFORMATION))
    if configuration is not None:
        chosen, postprocessing = [_named(name, trained, label) for name in _names(configuration)], None
    elif len(found) == 1:
        information = Value.read(found[0])
        chosen, postprocessing = _best(information, trained, label)
        if folds is None:
            folds = [str(fold.raw) for fold in information.get("folds").elements()]
    elif len(trained) == 1:
        chosen, postprocessing = trained, None
    else:
        raise ArgumentError(f"{label} does not say which model is best; {_choices(trained)}")
    return of_folders(chosen, folds, checkpoint, postprocessing)


def of_folders(
    folders: Sequence[Path], folds: Folds | None, checkpoint: str | None, postprocessing: Path | None = None
) -> Plan | Source:
    """Several are an ensemble. As in nnU-Net, only the last result is postprocessed."""
    stages: dict[str, Stage] = {}
    sources: dict[str, Source] = {}

    def part(folder: Path, is_result: bool) -> Part:
        refines = None
        if cascade := read_cascade(folder, checkpoint):
            if cascade.previous.name not in stages:
                if read_cascade(cascade.previous, checkpoint):
                    raise VoxcError(f"{cascade.previous} is a second stage too; write such a chain as a task's file")
                stages[cascade.previous.name] = Stage(name_of(cascade.previous), (part(cascade.previous, False),))
            refines = Refines(stages[cascade.previous.name].name, cascade.labels)
        sources[name_of(folder)] = Source(
            folder, folds, checkpoint, changes={} if is_result else {"postprocessing": ()}
        )
        return Part(name_of(folder), refines=refines)

    def name_of(folder: Path) -> str:
        if not (folder / "plans.json").exists():  # the first version's are told apart only by their configuration
            return folder.absolute().parent.parent.name
        is_one_training = len({each.name.rpartition("__")[0] for each in folders}) == 1
        name = folder.absolute().name
        return name.rpartition("__")[2] if is_one_training else name

    parts = tuple(part(folder, len(folders) == 1) for folder in folders)
    if len(parts) == 1 and not stages:
        return sources[parts[0].model]
    if len(parts) == 1:
        return Plan(Task((*stages.values(), Stage(parts[0].model, parts))), sources)
    steps: tuple[KeepLargest, ...] = read_postprocessing(postprocessing) if postprocessing else ()
    return Plan(Task((*stages.values(), Stage("ensemble", parts, combine="average", keep_largest=steps))), sources)


def _best(information: Value, trained: Sequence[Path], label: Path) -> tuple[list[Path], Path | None]:
    """Its paths are those of the machine that trained it, so only their ends count."""
    best, dataset = information.get("best_model_or_ensemble"), information.file.parent
    folders = [
        dataset / "__".join(model.get(key).text() for key in ("trainer", "plans_identifier", "configuration"))
        for model in best.get("selected_model_or_models").elements()
    ]
    for folder in folders or [dataset]:
        if folder not in trained:
            raise VoxcError(f"{label} lacks {folder.name}, which nnU-Net found best; copy it, or {_choices(trained)}")
    if len(folders) == 1:  # its own folder has the postprocessing
        return folders, None
    *_, ensemble, name = ["", *re.split(r"[/\\]", best.get("postprocessing_file").text())]
    if not (path := dataset / "ensembles" / ensemble / name).is_file():
        raise VoxcError(
            f"{label} lacks ensembles/{ensemble}/{name}, the postprocessing of its ensemble; copy it, or to do without "
            f"give --configuration {','.join(folder.name for folder in folders)}"
        )
    return folders, path


def _names(configuration: str | Sequence[str]) -> list[str]:
    names = re.findall(r"[^\s,;]+", configuration) if isinstance(configuration, str) else list(map(str, configuration))
    if not names or len(set(names)) < len(names):
        raise ArgumentError(f"configuration must name each once, as in 2d,3d_fullres, not {configuration!r}")
    return names


def _named(name: str, trained: Sequence[Path], label: Path) -> Path:
    """nnU-Net's first version has the configuration two folders up."""
    found = [path for path in trained if name in (path.name, path.name.rpartition("__")[2], path.parent.parent.name)]
    if len(found) != 1:
        raise ArgumentError(f"{label} has {len(found)} models of the configuration {name!r}; {_choices(trained)}")
    return found[0]


def _choices(trained: Sequence[Path]) -> str:
    if not trained:
        return "give a folder, or a zip, that holds plans.json, dataset.json and fold_0"
    names = [path.name if (path / "plans.json").exists() else path.parent.parent.name for path in trained]
    return f"choose among {', '.join(names)} with --configuration"


def _has_plans(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _PLANS)

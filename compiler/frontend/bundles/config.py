"""A bundle's configuration, with its references, macros and expressions. Only what is asked for is worked out."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from voxc_runtime import VoxcError

from ..nnunet.values import MAX_JSON_BYTES, Value
from .expressions import NotData, worked_out

Place = tuple[str, ...]

_MOST_VALUES = 100_000  # references to references could otherwise take for ever
_REFERENCE = re.compile(r"@((?:\w|::|#)+)")
_MACRO = re.compile(r"%(?:(.*\.(?:json|ya?ml))(?:$|#|::))?(.*)", re.IGNORECASE)
_REQUIRED: Any = object()


class Unsupported(VoxcError):
    """The configuration is sound, but asks for what voxc does not do."""


def read_document(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".json":
        document = Value.read(path).raw
    else:
        import yaml

        try:
            if path.stat().st_size > MAX_JSON_BYTES:
                raise VoxcError(f"{path} has over {MAX_JSON_BYTES:,} bytes, which is the limit; check the file")
            document = yaml.safe_load(path.read_bytes())
        except OSError as error:
            raise VoxcError(f"cannot read {path}: {error.strerror}; copy the whole of the bundle") from error
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            detail = " ".join(str(error).split())[:300]
            raise VoxcError(f"{path} is not plain YAML ({detail}), and nothing in it was run; mend it") from None
    if not isinstance(document, dict):
        raise VoxcError(f"{path} must hold settings by name; copy it again")
    return document


class Config:
    def __init__(self, file: Path, root: Path) -> None:
        self.file, self._root, self._count = file, root, 0
        self._document = read_document(file) | {"bundle_root": "."}

    def get(self, name: str) -> Any:
        """A setting at the top, or None."""
        return self.resolved(self._document.get(name), (name,))

    def components(self, name: str) -> Iterator["Component"]:
        """Those of this class that stand at the top, or in a list there."""
        for key, raw in self._document.items():
            listed = [((key, str(index)), each) for index, each in enumerate(raw)] if isinstance(raw, list) else []
            for place, each in [((key,), raw), *listed]:
                if isinstance(each, dict) and str(each.get("_target_")).rpartition(".")[2] == name:
                    yield from filter(None, [self.resolved(each, place)])

    def resolved(self, raw: Any, place: Place) -> Any:
        """Plain data, with a `Component` for each object. One that is disabled is None, and is left out of a list."""
        try:
            return self._resolved(raw, place)
        except RecursionError:
            raise self.error(place, "refers to itself; mend it") from None

    def syntax(self, raw: Any, place: Place) -> ast.expr | None:
        """That of an expression, in which a reference is a name that starts with @."""
        if not (isinstance(raw, str) and raw.startswith("$")):
            return None
        references = _REFERENCE.findall(raw)
        text = _REFERENCE.sub(lambda found: f"_reference_{references.index(found[1])}", raw[1:])
        try:
            tree = ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError, MemoryError, RecursionError):
            raise self._not_data(place, raw) from None
        names = {f"_reference_{number}": f"@{reference}" for number, reference in enumerate(references)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                node.id = names.get(node.id, node.id)
        return tree

    def error(self, place: Place, problem: str) -> VoxcError:
        return VoxcError(f"{self.file}: {'::'.join(place)} {problem}")

    def _resolved(self, raw: Any, place: Place) -> Any:
        self._count += 1
        if self._count > _MOST_VALUES:
            raise self.error(
                place, f"takes the configuration past {_MOST_VALUES:,} values, which is the limit; mend it"
            )
        raw, place = self._expanded(raw, place)
        if isinstance(raw, list):
            values = [self._resolved(each, (*place, str(index))) for index, each in enumerate(raw)]
            return [value for value, each in zip(values, raw) if value is not None or not isinstance(each, dict)]
        if isinstance(raw, dict) and "_target_" in raw:
            is_disabled = self._resolved(raw.get("_disabled_"), (*place, "_disabled_"))
            return None if str(is_disabled).strip().lower() in ("true", "1") else Component(self, raw, place)
        if isinstance(raw, dict):
            return {key: self._resolved(each, (*place, str(key))) for key, each in raw.items()}
        if isinstance(raw, str) and raw.startswith("@"):
            return self._referred(raw, place)
        if not (tree := self.syntax(raw, place)):
            return raw
        try:
            return worked_out(tree, lambda name: self._referred(name, place))
        except NotData as error:
            raise self._not_data(place, error.args[0]) from None
        except VoxcError:
            raise
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise self.error(place, f"cannot be worked out ({error}); mend it") from None

    def _referred(self, name: str, place: Place) -> Any:
        if not name.startswith("@"):
            raise NotData(name)
        return self._resolved(*self._found(self._document, name[1:], place))

    def _expanded(self, raw: Any, place: Place) -> tuple[Any, Place]:
        """A macro is a copy of another setting, which may be in another of the bundle's files."""
        if not (isinstance(raw, str) and (macro := _MACRO.fullmatch(raw))):
            return raw, place
        document = self._document
        if macro[1]:
            near = [path for folder in (self._root, self.file.parent) if (path := folder / macro[1]).is_file()]
            if not near or not near[0].resolve().is_relative_to(self._root.resolve()):
                raise self.error(place, f"copies from {macro[1]}, which is not in the bundle; put it there")
            document = read_document(near[0])
        return self._found(document, macro[2], place)

    def _found(self, document: Any, name: str, place: Place) -> tuple[Any, Place]:
        """Each separator at the start of a name goes up one level from the place that has it."""
        keys = re.split("#|::", name) if name else []
        levels = next((number for number, key in enumerate(keys) if key), 0)
        path = (*place[:-levels], *keys[levels:]) if levels else tuple(keys)
        found: Place = ()
        for key in path:
            members = dict(enumerate(document)) if isinstance(document, list) else document
            named = {str(label): each for label, each in members.items()} if isinstance(members, dict) else {}
            if key not in named:
                raise self.error(place, f"refers to {name[:100]}, which is not there; mend it")
            document, found = self._expanded(named[key], (*found, key))
        return document, found

    def _not_data(self, place: Place, code: str) -> Unsupported:
        return Unsupported(
            f"{self.file}: the expression at {'::'.join(place)} has {code[:100]!r}, which voxc does not read as data, "
            "so it is refused, and nothing in it was run; write its value in its place"
        )


class Component:
    """An object that MONAI would make. `name` is its class, with the package only if that is not MONAI."""

    def __init__(self, config: Config, raw: dict[str, Any], place: Place) -> None:
        self._config, self._raw, self.place = config, raw, place
        target = str(self.get("_target_"))
        self.name = target.rpartition(".")[2] if target.startswith("monai.") else target
        self.arguments = [str(key) for key in raw if key not in ("_target_", "_disabled_", "_requires_", "_desc_")]

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        if key in self._raw:
            return self._config.resolved(self._raw[key], (*self.place, key))
        if default is _REQUIRED:
            raise self.error(f"has no {key}; mend it")
        return default

    def keys(self, key: str) -> list[str]:
        """Those of an argument that is a table. Its values are not worked out."""
        table = self._raw.get(key)
        return list(map(str, table)) if isinstance(table, dict) else []

    def syntax(self, key: str) -> ast.expr | None:
        return self._config.syntax(self._raw.get(key), (*self.place, key))

    def takes(self, *known: str, **defaults: Any) -> None:
        """Refuses any other argument, and any other value of those in `defaults`."""
        for key in self.arguments:
            if key not in known and (key not in defaults or self.get(key) != defaults[key]):
                raise self.unsupported(f"with {key} = {str(self._raw.get(key))[:60]}")

    def error(self, problem: str) -> VoxcError:
        return self._config.error(self.place, f"({self.name[:100]}) {problem}")

    def unsupported(self, detail: str = "") -> Unsupported:
        return Unsupported(
            f"{self._config.file} has {f'{self.name[:100]} {detail}'.strip()} (at {'::'.join(self.place)}), which voxc "
            "lacks; nothing in the bundle was run. If a recipe can do without it, write one and give it with --recipe"
        )

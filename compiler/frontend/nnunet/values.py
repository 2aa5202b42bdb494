"""The values in a JSON file, each checked as it is taken, with its place in the message."""

import json
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxc_runtime import VoxcError

MAX_JSON_BYTES = 64 << 20
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Value:
    raw: Any
    file: Path
    place: str = ""

    @classmethod
    def read(cls, path: Path) -> "Value":
        try:
            if (size := path.stat().st_size) > MAX_JSON_BYTES:
                raise VoxcError(f"{path} has {size:,} bytes, and the limit is {MAX_JSON_BYTES:,}; check the file")
            return cls(json.loads(path.read_bytes()), path)  # json finds the encoding of bytes, and skips a BOM
        except OSError as error:
            raise VoxcError(f"cannot read {path}: {error.strerror}; copy the whole of the trained folder") from error
        except (ValueError, RecursionError) as error:
            raise VoxcError(f"{path} is not valid JSON in UTF-8 ({error}); mend it, or copy it again") from error

    def error(self, wanted: str) -> VoxcError:
        return VoxcError(f"{self.file}: {self.place or 'the whole'} must be {wanted}, not {reprlib.repr(self.raw)}")

    def unsupported(self, what: str) -> VoxcError:
        return unsupported(f"{self.file} has {what} (at {self.place})")

    def get(self, key: str, default: Any = _REQUIRED) -> "Value":
        place = f"{self.place}.{key}" if self.place else key
        if key not in self and default is _REQUIRED:
            raise VoxcError(f"{self.file} has no {place}; use the file that nnU-Net wrote in the trained folder")
        return Value(self.raw.get(key, default), self.file, place)

    def __contains__(self, key: str) -> bool:
        return key in self._object()

    def members(self) -> dict[str, "Value"]:
        return {key: self.get(key) for key in self._object()}

    def elements(self, count: int | None = None) -> list["Value"]:
        if not isinstance(self.raw, list | tuple) or count not in (None, len(self.raw)):
            raise self.error("a list" if count is None else f"a list of {count}")
        return [Value(each, self.file, f"{self.place}[{number}]") for number, each in enumerate(self.raw)]

    def repeated(self, count: int) -> list["Value"]:
        """A list, or one value for all."""
        return self.elements(count) if isinstance(self.raw, list) else [self] * count

    def text(self) -> str:
        if not isinstance(self.raw, str):
            raise self.error("text")
        return self.raw

    def supported(self, role: str, *names: str) -> str:
        if self.text() not in names:
            raise self.unsupported(f"the {role} {self.raw!r}")
        return self.text()

    def flag(self) -> bool:
        if not isinstance(self.raw, bool):
            raise self.error("true or false")
        return self.raw

    def whole(self, least: int = 1, most: int = 65535) -> int:
        if type(self.raw) not in (int, float) or not least <= self.raw <= most or self.raw % 1:
            raise self.error(f"a whole number from {least} to {most}")
        return int(self.raw)

    def number(self, positive: bool = False) -> float:
        """One that float32 can hold."""
        if type(self.raw) not in (int, float) or not (1e-30 if positive else -1e38) < self.raw < 1e38:
            raise self.error("a positive number" if positive else "a number")
        return float(self.raw)

    def _object(self) -> dict[str, Any]:
        if not isinstance(self.raw, dict):
            raise self.error("an object")
        return self.raw


def unsupported(problem: str) -> VoxcError:
    return VoxcError(
        f"{problem}, which voxc does not build from a folder; export the network with torch.onnx.export, "
        "and compile the ONNX file with a recipe (--recipe), or give it scans that are already prepared"
    )

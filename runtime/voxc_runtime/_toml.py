"""Reads the TOML files that users write."""

import tomllib
from importlib.resources.abc import Traversable
from typing import Any

from ._errors import ArgumentError


def read_toml(file: Traversable, kind: str) -> dict[str, Any]:
    """`kind` names the file in messages, as in "recipe". Some editors start UTF-8 with a mark."""
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ArgumentError(f"cannot read the {kind} {file}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise ArgumentError(f"the {kind} {file} is not UTF-8 text; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:  # tomllib passes on Python's limits of digits and of nesting
        raise ArgumentError(f"the {kind} {file} is not valid TOML: {error}; correct it") from error

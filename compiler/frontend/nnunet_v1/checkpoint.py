"""Reads a checkpoint as PyTorch wrote it before 1.6, as many published ones are: five pickles, then raw storages."""

import contextlib
import io
import pickletools
from pathlib import Path
from typing import Any

from ..nnunet.checkpoint import MAX_PICKLE_BYTES, Checkpoint
from ..nnunet.pickles import read_pickle

_START = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19."  # the pickle of PyTorch's magic number
_ITEM_SIZES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}


def read_checkpoint(path: Path) -> Checkpoint:
    is_older = False
    with contextlib.suppress(OSError), path.open("rb") as file:  # the other reader says what is wrong
        is_older = file.read(len(_START)) == _START
    return (_OlderCheckpoint if is_older else Checkpoint)(path)


class _OlderCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        self.path, self._places = path, dict[str, tuple[int, int]]()
        sizes: dict[str, int] = {}

        def note(identity: Any) -> Any:
            _, kind, key, place, count, view = identity
            if view is not None:
                raise ValueError("it has a view of a storage")
            sizes[key] = count * _ITEM_SIZES.get(kind.name.removeprefix("torch.").removesuffix("Storage"), 1)
            return identity[:5]

        with self._reading(), path.open("rb") as file:
            head = io.BytesIO(file.read(MAX_PICKLE_BYTES))
            _, _, system, self.entries, keys = (read_pickle(_next_pickle(head), self._stand_in, note) for _ in range(5))
            if not system["little_endian"]:
                raise ValueError("it is not little-endian")
            end = head.tell()
            for key in keys:
                self._places[key] = end + 8, sizes[key]  # after its count of elements
                end += 8 + sizes[key]
            if end != path.stat().st_size:
                raise ValueError("its length is not that of its tensors")

    def _storage(self, key: str) -> bytes:
        start, size = self._places[key]
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(size)


def _next_pickle(stream: io.BytesIO) -> bytes:
    start = stream.tell()
    for _ in pickletools.genops(stream):
        pass
    return bytes(stream.getbuffer()[start : stream.tell()])

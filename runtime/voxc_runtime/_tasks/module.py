"""A module that holds a task, and the modules of its models."""

from typing import Any, NoReturn

from .._errors import ArgumentError
from .._files import Contents
from .._module import Module
from .._scans.channels_last import channels_first


class TaskModule(Module):
    """It has no inputs or outputs, and only `segment` runs it."""

    def __init__(self, contents: Contents, threads: int | None = None) -> None:
        super().__init__(contents, threads)
        self._kept: dict[str, Module] = {}
        self._has_run: set[str] = set()

    def __call__(self, *arrays: Any) -> NoReturn:
        self._load()

    def run(self, inputs: Any, out: Any = None, *, stream: Any = None) -> NoReturn:
        self._load()

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskModule, (self._contents, self._chosen_threads)

    def __repr__(self) -> str:
        return f"<voxc task for {self._manifest['target']}, of {len(self._manifest['models'])} model(s)>"

    def _load(self) -> NoReturn:
        raise ArgumentError(
            f"{self._contents.label} is a task, which has no one network to call; label scans with it by `voxc segment`"
        )

    def _model(self, name: str) -> Module:
        """A new module, which loads at its first call."""
        return channels_first(Module(self._contents.of_model(name), self._chosen_threads))

    def _model_to_run(self, name: str) -> Module:
        """One scan needs only one model's weights at a time. A model that runs again stays loaded, for the next."""
        module = self._kept.get(name) or self._model(name)
        if name in self._has_run:
            self._kept[name] = module
        self._has_run.add(name)
        module.threads = self._chosen_threads
        return module

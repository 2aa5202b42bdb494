"""Messages and tables. Text from a model is never taken for markup or for terminal codes."""

import io
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from .._errors import VoxcError
from .signals import unwinding_on_termination

if TYPE_CHECKING:  # Typer and Rich wait for their first use, since the runtime needs only NumPy
    import typer

_UNLIMITED_WIDTH = 10_000  # in a file or a pipe a row is always one line


def new_app(description: str) -> "typer.Typer":
    import typer

    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def run_app(app: "typer.Typer", name: str) -> None:
    """Typer itself exits with 2 on wrong usage, and quietly with 130 on Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with unwinding_on_termination(), warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(prog_name=name)
        except VoxcError as error:
            problem = str(error)
        except MemoryError as error:
            problem = out_of_memory_message(error)
        except OSError as error:
            problem = f"{error}; check the path, its permissions and the free space"
        else:
            return
    print_error(problem)
    sys.exit(1)


def out_of_memory_message(error: MemoryError) -> str:
    size = f" ({error})" if str(error) else ""  # NumPy says how much it asked for
    return f"out of memory{size}; free some, or use a smaller input"


def print_error(problem: str) -> None:
    print("error: " + "\n".join(map(printable, problem.strip().splitlines())), file=sys.stderr)


def print_warning(problem: str) -> None:
    print("warning: " + printable(" ".join(problem.split())), file=sys.stderr)


def say(line: str = "") -> None:
    print(printable(line), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    columns = (
        Column(heading, justify="right", no_wrap=True) if heading in numeric else Column(heading, overflow="fold")
        for heading in headings
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    width = None if sys.stdout.isatty() else _UNLIMITED_WIDTH
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print_warning(str(message))


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)

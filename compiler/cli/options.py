"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

# Typer's own check of a path would be a usage error, and would say less than the reader of the file does.
Model = Annotated[
    Path,
    typer.Argument(metavar="MODEL", readable=False, help="An ONNX file, an nnU-Net, a bundle, a task or an operator."),
]
ModuleFile = Annotated[Path, typer.Argument(metavar="MODULE", readable=False, help="A .voxc file.")]

_INPUT_HELP = "A .npy or NIfTI file, NAME=FILE, or a .npz file of arrays by name. Repeatable."
Inputs = Annotated[list[str], typer.Option("--input", "-i", metavar="FILE", help=_INPUT_HELP)]
OptionalInputs = Annotated[
    list[str] | None, typer.Option("--input", "-i", metavar="FILE", help=f"{_INPUT_HELP} Seeded random by default.")
]
InputShapes = Annotated[
    list[str] | None,
    typer.Option(
        "--input-shape",
        metavar="NAME=SHAPE",
        help="As in x=1x1x96x96x96, or x=N,1,D,H,W to leave sizes open. Repeatable.",
    ),
]
TypicalShapes = Annotated[
    list[str] | None,
    typer.Option("--typical-shape", metavar="NAME=SHAPE", help="With open sizes, the shape to be fastest at."),
]
AssumeAnySize = Annotated[
    bool, typer.Option("--assume-any-size", help="Let a name open an axis that the ONNX file fixes.")
]
CallShapes = Annotated[
    list[str] | None,
    typer.Option("--input-shape", metavar="NAME=SHAPE", help="With open sizes, in place of the typical shape."),
]
Algorithm = Annotated[
    Literal["auto", "direct"], typer.Option(case_sensitive=False, help="direct never uses Winograd's algorithm.")
]
Precision = Annotated[
    Literal["float32", "float16", "bfloat16"],
    typer.Option(case_sensitive=False, help="Let a float32 model compute in 16 bits where that is faster: on a GPU."),
]
Threads = Annotated[int | None, typer.Option(min=1, metavar="N", help="By default all cores, or OMP_NUM_THREADS.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

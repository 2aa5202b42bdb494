"""`python -m voxc_runtime segment` is `voxc segment`, for a machine with no compiler."""

import sys

from ._errors import VoxcError
from ._segment.extras import SCANS, TERMINAL, require
from ._terminal.console import new_app, print_error, run_app


def main() -> None:
    try:
        require(TERMINAL + SCANS, "scans")
    except VoxcError as error:
        print_error(str(error))
        sys.exit(1)
    from ._segment.command import segment

    app = new_app("Use modules that voxc has compiled.")
    app.callback()(lambda: None)  # without one, Typer would drop the name of its only command
    app.command()(segment)
    run_app(app, "python -m voxc_runtime")


if __name__ == "__main__":
    main()

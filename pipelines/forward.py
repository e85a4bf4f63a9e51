"""Starts every entry point of MLproject: ``forward.py DIRECTORY COMMAND [ARGUMENT...]``.

COMMAND is one of the command line's, or a script in this directory.
"""

import os
import runpy
import sys
from pathlib import Path

from tempreg.cli import main

_QUERY_WARNING = (
    "tempreg: Warning: 'mlflow run' has logged the text of -P query as a parameter, with any "
    "password in it. Use -P query=@FILE, which logs only the file's name."
)


def convert_arguments(arguments: list[str]) -> list[str]:
    """Turn MLflow's ``--a_b value`` into ``--a-b=value``, the only form that switches accept."""
    words = iter(arguments)
    return [f"{w.replace('_', '-')}={next(words)}" if w.startswith("--") else w for w in words]


if __name__ == "__main__":
    directory, command, *mlflow_arguments = sys.argv[1:]
    arguments = convert_arguments(mlflow_arguments)
    if any(word.startswith("--query=") and not word.startswith("--query=@") for word in arguments):
        print(_QUERY_WARNING, file=sys.stderr)
    script = Path(__file__).resolve().with_name(command)
    os.chdir(directory)  # MLflow starts in the project's directory, but paths are the caller's.
    if script.suffix != ".py":
        sys.argv[1:] = [command, *arguments]
        sys.exit(main())
    sys.argv[1:] = arguments
    runpy.run_path(str(script), run_name="__main__")

"""Runs a command-line application: its errors, exit code, signals and garbage collection."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from cyclopts import App, CycloptsError

from tempreg.errors import InputError, TempregError
from tempreg.result import escape_control_characters

REFUSED_EXIT_CODE = 3
_GC_THRESHOLD = 1_000_000


class _Outcome(NamedTuple):
    """A command's status. Exit code 3 alone does not distinguish a refusal from corrupt storage."""

    name: str
    exit_code: int


def run_application(app: App, arguments: Sequence[str] | None = None) -> int:
    """Run `app`, report an error in one line, and return the exit code.

    If `arguments` is None, they are ``sys.argv``, and the command may configure the process.
    """
    if arguments is not None:
        return _execute_command(app, arguments).exit_code
    _configure_garbage_collector()
    previous_handler = signal.signal(signal.SIGTERM, _raise_exit)
    try:
        outcome = _execute_command(app, sys.argv[1:])
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    if run_id := os.environ.get("MLFLOW_RUN_ID"):
        _log_outcome(run_id, outcome)
    return outcome.exit_code


def _execute_command(app: App, arguments: Sequence[str]) -> _Outcome:
    try:
        exit_code = app(arguments, print_error=False, exit_on_error=False) or 0
    except (CycloptsError, InputError) as error:
        _print_error(error)
        return _Outcome("invalid_input", InputError.exit_code)
    except TempregError as error:
        _print_error(error)
        return _Outcome("failed", error.exit_code)
    return _Outcome("refused" if exit_code == REFUSED_EXIT_CODE else "succeeded", exit_code)


def _log_outcome(run_id: str, outcome: _Outcome) -> None:
    from tempreg.registry.mlflow.runs import log_outcome  # It imports MLflow, which takes seconds.

    try:
        log_outcome(run_id, *outcome)
    except TempregError as error:
        _print_error(f"The outcome was not logged to run {run_id}. {error}")


def _print_error(error: object) -> None:
    print("tempreg:", escape_control_characters(" ".join(str(error).split())), file=sys.stderr)


def _raise_exit(signal_number: int, _frame: object) -> NoReturn:
    """Unwind the stack, so that temporary files are removed and the run is marked as failed."""
    raise SystemExit(128 + signal_number)


def _configure_garbage_collector() -> None:
    """Collect rarely, because importing MLflow and torch creates many long-lived objects."""
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    # Triton, which transformers imports, prints a long report of leaks unless it is collected.
    if "triton" not in sys.modules:
        gc.freeze()

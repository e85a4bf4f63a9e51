"""One MLflow run for each command."""

import hashlib
import json
import os
import posixpath
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

import mlflow
import pyarrow as pa
from mlflow.entities import Dataset as MlflowDataset
from mlflow.entities import DatasetInput, InputTag, Metric, Param, RunTag, ViewType
from mlflow.tracking.context.default_context import DefaultRunContext
from mlflow.tracking.default_experiment import DEFAULT_EXPERIMENT_ID
from mlflow.utils.mlflow_tags import MLFLOW_PARENT_RUN_ID
from mlflow.utils.validation import (
    MAX_DATASET_NAME_SIZE,
    MAX_INPUT_TAG_VALUE_SIZE,
    MAX_PARAM_VAL_LENGTH,
)

from tempreg.data.dataset import Dataset
from tempreg.io.storage.urls import OBJECT_STORES, get_url_scheme, redact_secrets
from tempreg.io.writers.table import open_table_writer
from tempreg.registry.mlflow.artifacts import ArtifactDirectory
from tempreg.registry.mlflow.connection import (
    STORE_ERRORS,
    MlflowConnection,
    allow_transfer,
    connect,
    is_store_failure,
    iterate_pages,
)
from tempreg.registry.mlflow.tags import format_tag
from tempreg.registry.records.migrations import RUN_ARTIFACT_REDACTORS

_COMMAND_TAG = "tempreg_command"
_CHILD_RUN_TAG = "tempreg_run_id"
"""On a run that ``mlflow run`` created: the run that has the command's results."""
_MAX_RUN_NAME_LENGTH = 250


@dataclass(frozen=True)
class Run:
    """An active run."""

    connection: MlflowConnection
    id: str
    experiment_id: str

    def rename(self, name: str) -> None:
        """Set the name that MLflow's UI shows."""
        self.connection.client.update_run(self.id, name=format_tag(name, _MAX_RUN_NAME_LENGTH))

    def log_params(self, params: Mapping[str, Any]) -> None:
        """Log the `params` that have a value, unless ``mlflow run`` has already logged them."""
        logged_params = self.connection.client.get_run(self.id).data.params
        batch = [
            Param(name, _format_param(value))
            for name, value in _replace_query_with_digest(params).items()
            if value is not None and str(value) not in ("()", "[]") and name not in logged_params
        ]
        self.connection.client.log_batch(self.id, params=batch)

    def log_metrics(self, metrics: Mapping[str, float | None], step: int = 0) -> None:
        """Log the `metrics` that are not None."""
        timestamp = int(time.time() * 1000)
        batch = [
            Metric(name, float(value), timestamp, step)
            for name, value in metrics.items()
            if value is not None
        ]
        self.connection.client.log_batch(self.id, metrics=batch)

    def log_artifact(self, path: str | Path) -> None:
        """Upload the file at `path`."""
        with allow_transfer(Path(path).stat().st_size):
            self.connection.client.log_artifact(self.id, str(path))

    def log_text(self, text: str, file_name: str) -> None:
        """Upload `text` as the file `file_name`."""
        with allow_transfer(len(text)):
            self.connection.client.log_text(self.id, text, file_name)

    def log_dataset(self, dataset: Dataset[Any]) -> None:
        """Log the lineage of `dataset`, and upload the list of its rejected rows."""
        source_type, source = _describe_source(dataset)
        name = PurePath(dataset.files[0]).name if dataset.files else "DataFrame"
        lineage = MlflowDataset(
            name=format_tag(name, MAX_DATASET_NAME_SIZE),
            digest=dataset.digest[:32],
            source_type=source_type,
            source=json.dumps({key: format_tag(value) for key, value in source.items()}),
            profile=json.dumps({"num_rows": len(dataset), "files": len(dataset.files)}),
        )
        # MLflow keeps one dataset for each name and digest, so each run also tags its own source.
        tags = [InputTag("mlflow.data.context", "training")]
        tags += [
            InputTag(f"source_{key}", format_tag(value, MAX_INPUT_TAG_VALUE_SIZE))
            for key, value in source.items()
        ]
        self.connection.client.log_inputs(self.id, [DatasetInput(lineage, tags)])
        if len(dataset.rejected_rows):
            with TemporaryDirectory() as directory:
                path = Path(directory, "set_aside.csv")
                with open_table_writer(path) as write:
                    write(pa.Table.from_pandas(dataset.rejected_rows.table, preserve_index=False))
                self.log_artifact(path)

    def start_child_run(self, name: str, params: Mapping[str, Any]) -> AbstractContextManager[Run]:
        """Start a child run."""
        return _create_run(self.connection, self.experiment_id, name, name, params, self.id)


@contextmanager
def start_standalone_run(command: str, params: Mapping[str, Any]) -> Iterator[Run]:
    """Connect, and start the run of a command that needs no registered model."""
    with connect() as connection, start_run(connection, command, params, "tempreg") as run:
        yield run


@contextmanager
def start_run(
    connection: MlflowConnection, command: str, params: Mapping[str, Any], experiment_name: str
) -> Iterator[Run]:
    """Start the run of `command`, in `experiment_name` unless the user has chosen an experiment.

    It is a child of the caller's active run, or of the run that ``mlflow run`` created. If that
    one is in an experiment that the user chose, the first command logs to it directly.
    """
    # MLflow's active run and variables refer to its default store.
    environment = os.environ if connection.is_default else {}
    active_run = mlflow.active_run() if connection.is_default else None
    project_run_id = None if active_run else environment.get("MLFLOW_RUN_ID")
    if active_run:
        experiment_id = active_run.info.experiment_id
    elif project_run_id:
        project_run = connection.client.get_run(project_run_id)
        experiment_id = project_run.info.experiment_id
        if experiment_id == DEFAULT_EXPERIMENT_ID:
            experiment_id = connection.ensure_experiment(experiment_name)
        elif _COMMAND_TAG not in project_run.data.tags:
            connection.client.set_tag(project_run_id, _COMMAND_TAG, command)
            run = Run(connection, project_run_id, experiment_id)
            run.log_params(params)
            yield run
            return
    else:
        experiment_id = environment.get("MLFLOW_EXPERIMENT_ID") or connection.ensure_experiment(
            environment.get("MLFLOW_EXPERIMENT_NAME", experiment_name)
        )
    name = f"{params['name']} {command}" if "name" in params else command
    parent_run_id = active_run.info.run_id if active_run else project_run_id
    with _create_run(connection, experiment_id, command, name, params, parent_run_id) as run:
        if project_run_id:
            connection.client.set_tag(project_run_id, _CHILD_RUN_TAG, run.id)
        yield run


def log_outcome(run_id: str, outcome: str, exit_code: int) -> None:
    """Tag the run that ``mlflow run`` created, because it reports every nonzero exit code as 1."""
    tags = [RunTag("tempreg_outcome", outcome), RunTag("tempreg_exit_code", str(exit_code))]
    with connect() as connection:
        connection.client.log_batch(run_id, tags=tags)


def redact_run_summaries(connection: MlflowConnection, model_name: str) -> None:
    """Remove the source names that formats 1 and 2 logged from all runs of `model_name`."""
    client = connection.client
    experiments = iterate_pages(partial(client.search_experiments, ViewType.ALL))
    experiment_ids = [experiment.experiment_id for experiment in experiments]
    condition = f"params.name = '{model_name}' AND tags.tempreg_command LIKE '%'"
    for run in iterate_pages(partial(client.search_runs, experiment_ids, condition, ViewType.ALL)):
        location = run.info.artifact_uri
        with ArtifactDirectory(connection, location, None).open(
            list(RUN_ARTIFACT_REDACTORS)
        ) as directory:
            paths = filter(Path.is_file, map(directory.joinpath, RUN_ARTIFACT_REDACTORS))
            texts = {path.name: path.read_text("utf-8") for path in paths}
        for name, text in texts.items():
            if (redacted := RUN_ARTIFACT_REDACTORS[name](text)) != text:
                with TemporaryDirectory() as staging:
                    Path(staging, name).write_text(redacted, "utf-8")
                    connection.get_repository(location).log_artifact(str(Path(staging, name)))


@contextmanager
def _create_run(
    connection: MlflowConnection,
    experiment_id: str,
    command: str,
    name: str,
    params: Mapping[str, Any],
    parent_run_id: str | None,
) -> Iterator[Run]:
    tags = DefaultRunContext().tags() | {_COMMAND_TAG: command}
    if parent_run_id:
        tags[MLFLOW_PARENT_RUN_ID] = parent_run_id
    run_name = format_tag(name, _MAX_RUN_NAME_LENGTH)
    run_id = connection.client.create_run(experiment_id, tags=tags, run_name=run_name).info.run_id
    try:
        run = Run(connection, run_id, experiment_id)
        run.log_params(params)
        yield run
    except BaseException as error:
        # Another request to a store that has just failed would only wait for a second timeout.
        if not is_store_failure(error):
            with suppress(*STORE_ERRORS):
                connection.client.set_terminated(run_id, "FAILED")
        raise
    connection.client.set_terminated(run_id)


def _replace_query_with_digest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace ``query`` with its SHA-256. No pattern finds every secret that SQL can contain."""
    result = dict(values)
    if query := result.pop("query", None):
        result["query_digest"] = hashlib.sha256(query.encode(errors="surrogatepass")).hexdigest()
    return result


def _format_param(value: object) -> str:
    items = value if isinstance(value, tuple | list) else [value]
    return format_tag(",".join(redact_secrets(str(item)) for item in items), MAX_PARAM_VAL_LENGTH)


def _describe_source(dataset: Dataset[Any]) -> tuple[str, dict[str, str]]:
    """Return the source type of `dataset`, and its location, version and query digest."""
    files = dataset.files
    origins = dataset.origins
    source_types = {origins[file].source_type if file in origins else "local" for file in files}
    source_type = source_types.pop() if len(source_types) == 1 else "mixed"
    if source_type == "delta_table" and len(files) == 1:  # The keys of MLflow's own Delta source.
        return source_type, {"path": files[0], "delta_table_version": origins[files[0]].version}
    source = {"uri": _find_common_location(files)}
    if source_type in ("delta_table", "mixed") and origins:
        source["version"] = ", ".join(f"{file} {item.version}" for file, item in origins.items())
    elif origins:  # These versions are timestamps.
        source["version"] = max(origin.version for origin in origins.values())
    return source_type, source | _replace_query_with_digest({"query": dataset.schema.query})


def _find_common_location(files: Sequence[str]) -> str:
    """Return the common directory of `files`: one for local paths, and one for each remote root."""
    paths_by_root: dict[str, list[str]] = {}
    for file in files:
        scheme = get_url_scheme(file)
        root = "/".join(file.split("/")[:3]) if scheme in OBJECT_STORES else file if scheme else ""
        paths_by_root.setdefault(root, []).append(file.removeprefix(root))
    local_paths = paths_by_root.pop("", [])
    if len({Path(path).is_absolute() for path in local_paths}) > 1:  # commonpath refuses a mix.
        local_paths = [str(Path(path).absolute()) for path in local_paths]
    locations = [root + posixpath.commonpath(paths) for root, paths in paths_by_root.items()]
    return ", ".join([os.path.commonpath(local_paths), *locations] if local_paths else locations)

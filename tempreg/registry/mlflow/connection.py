"""The connection to MLflow: store selection, client settings and error conversion.

MLflow's environment variables select the store. MLflow also reads its timeout and retry count from
the environment on each request, so all threads share them. A value that the user has set is never
replaced or removed.
"""

import logging
import os
import re
import shutil
import sqlite3
import threading
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote, urlsplit

import mlflow
import requests
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import LoggedModel
from mlflow.environment_variables import MLFLOW_ENABLE_WORKSPACES
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.store.entities import PagedList
from safetensors import SafetensorError
from sqlalchemy import make_url
from sqlalchemy.exc import SQLAlchemyError

from tempreg.errors import InputError, TempregError
from tempreg.io.storage.urls import format_cause, redact_secrets
from tempreg.process_state import share_between_threads
from tempreg.registry.relocation import DATABASE_TAG, require_unmoved_store

NOT_FOUND = "RESOURCE_DOES_NOT_EXIST"
STORE_ERRORS = (MlflowException, SQLAlchemyError, sqlite3.Error, requests.RequestException)
_UNITY_CATALOG = "databricks-uc"
_default_uri: ContextVar[str | None] = ContextVar("_default_uri", default=None)
"""If set, the store that the current thread uses in place of MLflow's default."""

_LIMITATIONS = {
    _UNITY_CATALOG: "Unity Catalog cannot search versions by tag",
    "uc": "the open-source Unity Catalog has no tags or aliases",
    "databricks": "the Databricks workspace registry has no aliases",
    "azureml": "Azure ML has no logged models",
}
# Without this tag, MLflow's UI shows an experiment as a language model's.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
# MLflow does not wrap the errors of these optional packages.
_STORAGE_PACKAGES = {"azure", "boto3", "botocore", "google", "paramiko", "s3transfer"}
_MAX_CONCURRENT_REQUESTS = 3

# With MLflow's defaults, a server that is down takes four minutes to become an error.
_DEFAULT_VARIABLES = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_BASE_TIMEOUT_SECONDS = 15
_MIN_BYTES_PER_SECOND = 1_000_000
_LOGGER_NAMES = ("mlflow", "alembic", "urllib3")


class _RequestTimeout:
    """Keeps the timeout variable at the longest timeout that any thread currently needs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_timeouts: list[int] = []
        self._written_value: str | None = None

    @contextmanager
    def allow_transfer(self, byte_count: int) -> Iterator[None]:
        """Allow a request the base timeout, plus the time to transfer `byte_count` bytes.

        An artifact proxy is silent until it has moved a whole file to or from its backing store.
        """
        timeout = _BASE_TIMEOUT_SECONDS + byte_count // _MIN_BYTES_PER_SECOND
        with self._lock:
            self._active_timeouts.append(timeout)
            self._update_variable()
        try:
            yield
        finally:
            with self._lock:
                self._active_timeouts.remove(timeout)
                self._update_variable()

    def _update_variable(self) -> None:
        if os.environ.get(_TIMEOUT_VARIABLE) not in (None, self._written_value):
            self._written_value = None  # The user has set it.
        elif self._active_timeouts:
            self._written_value = str(max(self._active_timeouts))
            os.environ[_TIMEOUT_VARIABLE] = self._written_value
        else:
            self._written_value = None
            os.environ.pop(_TIMEOUT_VARIABLE, None)


allow_transfer = _RequestTimeout().allow_transfer


@share_between_threads
@contextmanager
def configure_client() -> Iterator[None]:
    """Make MLflow fail fast and print nothing within the ``with`` block."""
    variables = {key: value for key, value in _DEFAULT_VARIABLES.items() if key not in os.environ}
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGER_NAMES)}
    os.environ.update(variables)
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        with allow_transfer(0):
            yield
    finally:
        for name, value in variables.items():
            if os.environ.get(name) == value:
                del os.environ[name]
        for logger, level in levels.items():
            if logger.level == logging.CRITICAL:
                logger.setLevel(level)


class MlflowConnection:
    """A tracking store and its registry. Nothing is created until something is written."""

    def __init__(self, uri: str | None = None) -> None:
        """Select the store at `uri`, or else MLflow's default."""
        uri = uri or _default_uri.get()
        self._registry_uri = uri or mlflow.get_registry_uri()
        # A hosted registry has no tracking store of its own to keep files in.
        self._tracking_uri = uri if uri and not _get_limitation(uri) else mlflow.get_tracking_uri()
        self.is_default = self._tracking_uri == mlflow.get_tracking_uri()
        """Whether MLflow's fluent API and its variables refer to this tracking store."""

    def __str__(self) -> str:
        """Return the registry's URI without credentials, so that it is the same for every user."""
        return re.sub(r"(?<=://)[^/]*@", "", redact_secrets(self._registry_uri), count=1)

    @property
    def exists(self) -> bool:
        """False while the registry is a SQLite file that has not been created."""
        return not _is_missing_file(self._registry_uri)

    @property
    def is_hosted(self) -> bool:
        """Whether the registry can hold only published copies."""
        return _get_limitation(self._registry_uri) is not None

    @property
    def may_hide_models(self) -> bool:
        """Whether searches may omit models. A server omits those that the caller may not read."""
        engine = urlsplit(self._registry_uri).scheme.partition("+")[0]
        return engine not in DATABASE_ENGINES or bool(MLFLOW_ENABLE_WORKSPACES.get())

    @property
    def concurrency(self) -> int:
        """How many requests to send concurrently. A direct database connection would only block."""
        return _MAX_CONCURRENT_REQUESTS if self._is_server else 1

    @property
    def _is_server(self) -> bool:
        return self._tracking_uri.startswith("http")

    @cached_property
    def client(self) -> MlflowClient:
        """A client, which leaves the caller's active run and experiment unchanged."""
        for path in filter(None, map(_get_sqlite_path, (self._tracking_uri, self._registry_uri))):
            if not path.exists():
                _create_database(path)
        return self._create_client(self._tracking_uri)

    @cached_property
    def reader(self) -> MlflowClient:
        """A client for reading the registry, which does not create a missing tracking store."""
        is_registry_only = self.exists and _is_missing_file(self._tracking_uri)
        return self._create_client(self._registry_uri) if is_registry_only else self.client

    def require_working_state(self, name: str) -> None:
        """Raise, without connecting, if the model `name` cannot be trained in this registry."""
        if limitation := _get_limitation(self._registry_uri):
            raise InputError(
                f"This registry cannot hold the heads, rows and history of {name}, because "
                f"{limitation}. "
                "Point MLFLOW_TRACKING_URI and MLFLOW_REGISTRY_URI at an MLflow server or a "
                f"database. Then 'tempreg publish {name} --to URI --as NAME' copies the champion "
                "to a registry that has aliases."
            )

    def get_version_source(self, logged_model: LoggedModel) -> str:
        """Return the ``source`` of a model version that has the files of `logged_model`."""
        # A database resolves ``models:/`` in the default tracking store, and not in its client's.
        can_resolve_id = self.is_default or self._is_server
        return str(logged_model.model_uri if can_resolve_id else logged_model.artifact_location)

    def get_repository(self, location: str) -> ArtifactRepository:
        """Return the artifact repository at `location`."""
        if location.startswith("models:"):
            return get_artifact_repository(location, self._tracking_uri, self._registry_uri)
        # A proxied location does not name its server.
        server_uri = self._tracking_uri if self._is_server else self._registry_uri
        is_proxied = location.startswith("mlflow-artifacts:")
        return get_artifact_repository(location, server_uri if is_proxied else None)

    def ensure_experiment(self, name: str) -> str:
        """Return the id of the experiment `name`, after creating or restoring it if necessary."""
        database_path = _get_sqlite_path(self._tracking_uri)
        owner_tags = {}
        if database_path and name.startswith("tempreg"):
            owner_tags[DATABASE_TAG] = str(database_path.resolve())
        if (experiment := self.client.get_experiment_by_name(name)) is None:
            location = None
            if database_path and not self.is_default:  # MLflow would use the working directory.
                location = str(database_path.resolve().parent / "mlruns" / name)
            with suppress_mlflow_errors("RESOURCE_ALREADY_EXISTS"):
                return self.client.create_experiment(name, location, _EXPERIMENT_TAGS | owner_tags)
            return self.ensure_experiment(name)
        if experiment.lifecycle_stage == "deleted":
            self.client.restore_experiment(experiment.experiment_id)
        for key, value in owner_tags.items() - experiment.tags.items():
            self.client.set_experiment_tag(experiment.experiment_id, key, value)
        return str(experiment.experiment_id)

    def _create_client(self, tracking_uri: str) -> MlflowClient:
        client = MlflowClient(tracking_uri, self._registry_uri)
        if database_path := _get_sqlite_path(tracking_uri):
            registry_paths = {_get_sqlite_path(self._registry_uri)} - {database_path}
            with _attribute_errors_to_store():
                require_unmoved_store(database_path, *filter(None, registry_paths))
        return client


@contextmanager
def connect(uri: str | None = None) -> Iterator[MlflowConnection]:
    """Yield the store at `uri`, or the default one, with MLflow's client configured."""
    connection = MlflowConnection(uri)
    with configure_client(), convert_io_errors(connection):
        yield connection


@contextmanager
def use_temporary_registry() -> Iterator[None]:
    """Make the commands that this thread runs in the ``with`` block use a temporary store."""
    with (
        TemporaryDirectory(prefix="tempreg-") as directory,
        _default_uri.set(f"sqlite:///{Path(directory, 'mlflow.db')}"),
    ):
        yield


def require_publish_support(uri: str) -> None:
    """Raise if the registry at `uri` cannot hold a published copy."""
    if not _get_limitation(uri) and (":" not in uri or _get_scheme(uri) == "file"):
        raise InputError("--to takes a registry's URI, such as http://HOST:5000 or sqlite:///PATH.")
    if (limitation := _get_limitation(uri)) and _get_scheme(uri) != _UNITY_CATALOG:
        raise InputError(f"Cannot publish there, because {limitation}. Give --to another registry.")


def iterate_pages[T](search: Callable[..., PagedList[T]]) -> Iterator[T]:
    """Yield the results of every page of an MLflow `search`."""
    token = None
    while True:
        page = search(page_token=token)
        yield from page
        if not (token := page.token):
            return


@contextmanager
def suppress_mlflow_errors(*error_codes: str) -> Iterator[None]:
    """Suppress an `MlflowException` that has one of `error_codes`."""
    try:
        yield
    except MlflowException as error:
        if error.error_code not in error_codes:
            raise


@contextmanager
def convert_io_errors(connection: MlflowConnection) -> Iterator[None]:
    """Convert an I/O error into a `TempregError`, which names `connection` if MLflow raised it."""
    try:
        yield
    except Exception as error:
        if not _is_io_error(error):
            raise
        context = "by an I/O error"
        if is_store_failure(error):
            context = f"while working with the registry at {connection}"
        raise TempregError(
            f"Stopped {context}: {format_cause(error)}. "
            "Nothing registered was lost; run the command again once that is fixed."
        ) from error


def is_store_failure(error: BaseException) -> bool:
    """Whether `error` is an I/O error that was raised within a call to MLflow.

    Its type cannot tell: input files, outputs and the model hub raise the same types.
    """
    frames = traceback.walk_tb(error.__traceback__)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return isinstance(error, MlflowException) or (
        _is_io_error(error) and any(module.startswith("mlflow.") for module in modules)
    )


def _is_io_error(error: BaseException) -> bool:
    is_from_storage_sdk = type(error).__module__.partition(".")[0] in _STORAGE_PACKAGES
    return is_from_storage_sdk or isinstance(error, (*STORE_ERRORS, OSError, SafetensorError))


@contextmanager
def _attribute_errors_to_store() -> Iterator[None]:
    """Mark the errors of code that accesses the store's files without calling MLflow."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise MlflowException(str(error)) from error


def _get_limitation(uri: str) -> str | None:
    """Return why the hosted registry at `uri` cannot hold heads, rows and events, or None."""
    return _LIMITATIONS.get(_get_scheme(uri))


def _get_scheme(uri: str) -> str:
    return uri.partition(":")[0].strip().lower()


def _get_sqlite_path(uri: str) -> Path | None:
    if not uri.startswith("sqlite"):
        return None
    name = make_url(uri).database or ""
    if name.startswith("file:"):  # SQLite's URI syntax, which allows ``mode=ro``.
        name = unquote(urlsplit(name).path)
    return None if name in ("", ":memory:") else Path(name)


def _is_missing_file(uri: str) -> bool:
    return (path := _get_sqlite_path(uri)) is not None and not path.exists()


@_attribute_errors_to_store()
def _create_database(path: Path) -> None:
    """Create a database atomically, because MLflow cannot open a partly migrated one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if path.exists():
            return
        temporary_directory = Path(f"{path}.new")
        temporary_path = temporary_directory / uuid.uuid4().hex
        MlflowClient(f"sqlite:///{temporary_path}").search_experiments(max_results=1)
        temporary_path.replace(path)
        shutil.rmtree(temporary_directory)

"""A handle on one model in the registry, for the duration of one command."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, wraps
from typing import Any, Concatenate

from tempreg.data.rows import PeriodData
from tempreg.encoders import Encoder
from tempreg.errors import InputError, format_suggestions
from tempreg.registry.aliases import AliasReconciler
from tempreg.registry.deployment_store import DeploymentStore
from tempreg.registry.event_log import CommitConflictError, EventLog
from tempreg.registry.feature_store import FeatureStore, RowCache
from tempreg.registry.mlflow.connection import MlflowConnection, connect, require_publish_support
from tempreg.registry.mlflow.runs import Run, start_run
from tempreg.registry.mlflow.versions import Version, VersionStore
from tempreg.registry.records.pinned_recipe import PinnedRecipe
from tempreg.registry.records.state import CHAMPION, State
from tempreg.settings.runtime import RuntimeOptions

_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}")
_RESERVED_SUFFIXES = ("_heads", "_data", "_log")
_READ_ONLY_COMMANDS = ("load", "predict", "serve", "verify")
"""The commands that also work on a published copy."""
PUBLISHED_TAG = "tempreg_published_from"
"""The tag of a published copy, and of the registered model that holds it."""


class ModelHandle:
    """A model's deployments, heads, feature store and event log, and the command's run."""

    def __init__(
        self,
        connection: MlflowConnection,
        name: str,
        command: str,
        options: Mapping[str, Any],
        exit_stack: ExitStack,
    ) -> None:
        if not _NAME_PATTERN.fullmatch(name) or name.endswith(_RESERVED_SUFFIXES):
            raise InputError(
                f"{name!r} cannot name a model. Use letters, digits and '_.-', and no ending "
                f"{', '.join(_RESERVED_SUFFIXES)}."
            )
        self.connection = connection
        self.name = name
        self.runtime = RuntimeOptions.from_options(options)
        self._command = command
        self._options = options
        self._exit_stack = exit_stack
        self._experiment_name = f"tempreg-{name}"
        deployments = self._create_version_store("", "Certified votes of heads by period.")
        heads = self._create_version_store("_heads", f"The heads of {name}, by period.")
        self.deployments = DeploymentStore(deployments, self.runtime.allow_types)
        self.heads = DeploymentStore(heads, self.runtime.allow_types, stores_heads=True)
        self.feature_store = FeatureStore(
            self._create_version_store("_data", f"The encoded rows of {name}.")
        )
        self.event_log = EventLog(
            self._create_version_store("_log", f"The history of {name}. Do not edit.")
        )
        self._run_name: str | None = None
        self._encoders: dict[str, Encoder] = {}
        self._row_cache = RowCache(self.feature_store, lambda: self.run.id)

    @cached_property
    def run(self) -> Run:
        """The command's run. It starts with the first write, so invalid input creates none."""
        if self._command not in _READ_ONLY_COMMANDS and not self.exists and self.is_published:
            raise self.create_not_found_error()
        params = {"name": self.name, **self._options}
        return self._exit_stack.enter_context(
            start_run(self.connection, self._command, params, self._experiment_name)
        )

    def rename_run(self, period: object) -> None:
        """Append `period`, the last one of the command's result, to the run's name."""
        name = f"{self.name} {self._command} {period}"
        if "run" in vars(self) and name != self._run_name:  # A no-op starts no run.
            self.run.rename(name)
            self._run_name = name

    @cached_property
    def is_published(self) -> bool:
        """Whether the model has only published copies, and no heads, rows or event log."""
        if self.connection.is_hosted:
            return True
        registered = self.deployments.version_store.get_registered_model()
        return registered is not None and PUBLISHED_TAG in registered.tags

    @cached_property
    def reconciler(self) -> AliasReconciler:
        """The latest event, and users' alias changes since."""
        return AliasReconciler(
            self.event_log, self.deployments, lambda: self.run.id, self.feature_store
        )

    @property
    def exists(self) -> bool:
        """Whether the model has any event."""
        return not self._reads_copies and self.reconciler.exists

    @property
    def _reads_copies(self) -> bool:
        """Whether to avoid searches, which some registries of published copies refuse."""
        return self._command in _READ_ONLY_COMMANDS and self.is_published

    @property
    def state(self) -> State:
        """The state when it was last read or written, including alias changes in MLflow."""
        if not self.exists:
            raise self.create_not_found_error()
        return self.reconciler.state

    def append_event(
        self, event_type: str, summary: str, state: State, *, always: bool = False, **details: Any
    ) -> None:
        """Append an event if `state` differs, or if `always`. Call it in `retry_on_conflict`."""
        self.reconciler.append_event(event_type, summary, state, details, always=always)

    def refresh_state(self) -> None:
        """Clear the cached state and versions, so that they are read again."""
        vars(self).pop("reconciler", None)
        for store in (self.deployments, self.heads, self.feature_store):
            store.version_store.clear_cache()

    def sync_aliases(self) -> None:
        """Set MLflow's aliases to match the log, except any that a user has changed since."""
        self.reconciler.sync_aliases()

    def resolve_version(self, number_or_alias: str | int = CHAMPION) -> Version:
        """Return the deployment version that has `number_or_alias` in MLflow."""
        version_store = self.deployments.version_store
        selector = str(number_or_alias)
        number = (
            int(selector) if selector.isdecimal() else version_store.get_aliases().get(selector)
        )
        get_version = version_store.get_version
        if self._reads_copies:
            get_version = version_store.get_version_without_search
        if number is not None and (version := get_version(number)):
            return version
        if self._reads_copies:
            raise InputError(
                f"{self.name} has no version or alias {selector!r} in {self.connection}. "
                "Run 'tempreg publish' first."
            )
        if (newest := version_store.get_latest_version()) is None and not self.exists:
            raise self.create_not_found_error()
        remedy = f"Its newest is {newest.number}." if newest else "Run 'tempreg deploy' first."
        raise InputError(f"{self.name} has no version or alias {selector!r}. {remedy}")

    def get_encoder(self, pinned: PinnedRecipe) -> Encoder:
        """Return the cached encoder of `pinned`, which loads its weights on first use."""
        encoder = Encoder(pinned.recipe, self.runtime)
        return self._encoders.setdefault(pinned.encoder_key, encoder)

    def read_rows(self, pinned: PinnedRecipe, digest: str) -> PeriodData | None:
        """Return the rows with `digest`, encoded for `pinned`, or None if they are not stored."""
        return self._row_cache.read_rows(pinned, digest)

    def store_rows(
        self, pinned: PinnedRecipe, rows: Iterable[PeriodData], content_type: str
    ) -> None:
        """Store each set of encoded `rows`, unless it is empty or already stored."""
        self._row_cache.store_rows(pinned, rows, content_type)

    def create_not_found_error(self) -> InputError:
        """Return the error for a model that does not exist."""
        if self.is_published and self._command not in _READ_ONLY_COMMANDS:
            return InputError(
                f"{self.name} holds published copies, which only "
                f"{', '.join(_READ_ONLY_COMMANDS)} can use. "
                "Run this on the model that they were published from."
            )
        event_logs: Sequence[Any] = []
        if self.connection.exists and not self.is_published:
            event_logs = self.connection.reader.search_registered_models("name LIKE '%_log'")
        hint = format_suggestions(self.name, (log.name.removesuffix("_log") for log in event_logs))
        return InputError(
            f"There is no model {self.name!r} in {self.connection}.{hint} "
            "Create it with 'tempreg update', or set MLFLOW_TRACKING_URI."
        )

    def _create_version_store(self, suffix: str, description: str) -> VersionStore:
        return VersionStore(self.connection, self.name + suffix, description, self._experiment_name)


@contextmanager
def open_model(name: str, command: str, options: Mapping[str, Any]) -> Iterator[ModelHandle]:
    """Connect to the model `name`, which need not exist yet, for one command."""
    with connect() as connection, ExitStack() as exit_stack:
        if command not in _READ_ONLY_COMMANDS:
            connection.require_working_state(name)
        yield ModelHandle(connection, name, command, options, exit_stack)


@contextmanager
def open_publish_target(name: str, uri: str | None) -> Iterator[ModelHandle]:
    """Connect to the model that gets a published copy, by default in the same registry."""
    if uri is not None:
        require_publish_support(uri)
    with connect(uri) as connection, ExitStack() as exit_stack:
        yield ModelHandle(connection, name, "publish", {}, exit_stack)


def retry_on_conflict[**P, R](
    step: Callable[Concatenate[ModelHandle, P], R],
) -> Callable[Concatenate[ModelHandle, P], R]:
    """Decorate `step` to run again on the refreshed state after each `CommitConflictError`."""

    @wraps(step)
    def run_with_retries(model: ModelHandle, /, *arguments: P.args, **options: P.kwargs) -> R:
        while True:
            try:
                return step(model, *arguments, **options)
            except CommitConflictError:
                model.refresh_state()

    return run_with_retries

"""Copies of deployments in other registered models, and the events that record them.

A copy is created and looked up only with calls that Unity Catalog supports, so without searches.
"""

import shutil
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count

from tempreg.errors import InputError
from tempreg.registry.deployment_store import build_model_params
from tempreg.registry.event_log import EventLog
from tempreg.registry.mlflow.artifacts import PendingVersion
from tempreg.registry.mlflow.connection import NOT_FOUND, convert_io_errors, suppress_mlflow_errors
from tempreg.registry.mlflow.versions import Version
from tempreg.registry.model import PUBLISHED_TAG, ModelHandle
from tempreg.registry.records.base import Record
from tempreg.registry.records.deployment import Deployment, verify_encoder_bundle

PUBLISH_EVENT = "publish"
"""The type of event whose details are a `Publication`."""


class Publication(Record):
    """A copy of one deployment. It is logged before it is created, and again with its `number`."""

    version: int
    """The original's number."""
    registry: str
    name: str
    number: int | None = None
    inputs: tuple[str, ...] = ()
    """The digests of its training rows, kept here because the original may be deleted first."""

    def __str__(self) -> str:
        if self.number is None:
            return (
                f"any unfinished copy of version {self.version} in {self.name} at {self.registry}"
            )
        return f"{self.name} version {self.number} at {self.registry}"


def describe_published_copies(event_log: EventLog, digests: Collection[str]) -> tuple[str, ...]:
    """Describe each published copy that was trained on any row set in `digests`."""
    copies: dict[tuple[object, ...], Publication] = {}
    for version in event_log.list_versions() if digests else ():
        if version.tags.get("event") == PUBLISH_EVENT:
            copy = Publication.model_validate(event_log.read_event(version).details)
            if not set(copy.inputs).isdisjoint(digests):
                copies.pop((copy.version, copy.registry, copy.name, None), None)
                copies[copy.version, copy.registry, copy.name, copy.number] = copy
    return tuple(map(str, copies.values()))


def require_untrained_target(target: ModelHandle) -> None:
    """Raise if tempreg trains `target`: its gate and its event log control its aliases."""
    if target.connection.exists:
        with suppress_mlflow_errors(NOT_FOUND, "PERMISSION_DENIED"):
            target.connection.reader.get_registered_model(target.event_log.version_store.name)
            raise InputError(
                f"{target.name} at {target.connection} is a model that tempreg trains, "
                "so it takes no copies. Choose another name with --as, or another registry "
                "with --to."
            )


def copy_deployment(model: ModelHandle, version: Version, target: ModelHandle) -> Version:
    """Verify `version`, and register its files, parameters and metrics with `target`."""
    source = model.deployments.version_store
    client = target.connection.client
    destination = replace(
        target.deployments.version_store, description=_format_description(model.name)
    )
    with ExitStack() as stack:
        with convert_io_errors(model.connection):  # The enclosing connection is the target's.
            metrics = source.get_metrics(version)
            directory = stack.enter_context(source.open_files(version))
        manifest = Deployment.load(directory).manifest
        if manifest.bundled:
            verify_encoder_bundle(directory)
        origin = _format_origin(model, version)
        tags = {**model.deployments.build_tags(manifest), PUBLISHED_TAG: origin}
        # Metrics belong to a run, and the command's run is in the source's store.
        run_name = f"{target.name} publish {manifest.until}"
        run_id = client.create_run(destination.experiment_id, run_name=run_name).info.run_id
        client.set_terminated(run_id)
        client.set_registered_model_tag(target.name, PUBLISHED_TAG, model.name)
        pending_version = PendingVersion(
            partial(shutil.copytree, directory, dirs_exist_ok=True),
            tags | {"format": version.tags.get("format")},
            f"A copy of {origin}. {version.description}",
            run_id,
            build_model_params(manifest),
        )
        copy = destination.add_version(pending_version)
    destination.log_metrics(copy, metrics, run_id)
    return copy


def is_published_copy(model: ModelHandle, version: Version, copy: Version) -> bool:
    """Whether `copy` was published from `version` of `model`."""
    expected_tags = (_format_origin(model, version), version.tags.get("key"))
    return (copy.tags.get(PUBLISHED_TAG), copy.tags.get("key")) == expected_tags


def list_published_copies(model: ModelHandle) -> list[Version]:
    """Return a model's published copies, and any other version that has an alias.

    Without a search, versions are tried by number, up to the first gap beyond every alias.
    """
    version_store = model.deployments.version_store
    copies = []
    aliased_numbers = set(version_store.get_aliases().values())
    for number in count(1):
        version = version_store.get_version_without_search(number)
        if version and (PUBLISHED_TAG in version.tags or number in aliased_numbers):
            copies.append(version)
        elif not version and number > max(aliased_numbers, default=0):
            break
    return copies


def _format_origin(model: ModelHandle, version: Version) -> str:
    return f"{model.name} version {version.number}"


def _format_description(name: str) -> str:
    return f"Certified models that 'tempreg publish' copied from {name}."

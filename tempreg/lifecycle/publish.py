"""`publish`: copy a deployment to another registered model or another registry."""

from typing import Unpack

from tempreg.errors import IntegrityError
from tempreg.formatting import RESTART_NOTICE
from tempreg.lifecycle.promotion.gate import require_safe_version, validate_override
from tempreg.registry.mlflow.versions import Version
from tempreg.registry.model import ModelHandle, open_model, open_publish_target, retry_on_conflict
from tempreg.registry.publishing import (
    PUBLISH_EVENT,
    Publication,
    copy_deployment,
    is_published_copy,
    require_untrained_target,
)
from tempreg.registry.records.deployment import Manifest
from tempreg.registry.records.state import CHAMPION
from tempreg.result import Result
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.keywords import PublishKeywords
from tempreg.settings.prediction import AliasOptions


class Published(Result):
    """The original deployment, and the location of its copy."""

    name: str
    version: int
    registry: str
    target: str
    target_version: int
    alias: str
    new: bool
    """False if the alias already pointed at an intact copy of this deployment."""

    def summary(self) -> str:
        """Format the location and the model URI of the copy."""
        original = f"{self.name} version {self.version}"
        copy = f"{self.target} version {self.target_version} at {self.registry}"
        uri = f"models:/{self.target}@{self.alias}"
        if not self.new:
            return f"{original} is already published as {copy}, which is {uri}."
        return f"Published {original} as {copy}, which is now {uri}.\n{RESTART_NOTICE}"


@document_options("publish")
def publish(
    name: str,
    *,
    to: str | None = None,
    as_name: str | None = None,
    version: int | str = CHAMPION,
    force: bool = False,
    reason: str | None = None,
    **options: Unpack[PublishKeywords],
) -> Published:
    """Copy a deployment with its files, and point an alias at the copy. Safe to rerun.

    Parameters
    ----------
    name : str
        The name of the registered model.
    to : str, optional
        The URI of the registry that receives the copy. By default, the model's registry.
    as_name : str, optional
        The registered model that receives the copy. By default, `name`.
    version : int or str, default "champion"
        A deployment's version number or alias.
    force : bool, default False
        Accept a version that contains rows which amend replaced. Requires `reason`.
    reason : str, optional
        The reason to record in the model's history.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Examples
    --------
    >>> tempreg.publish("tickets", to="http://127.0.0.1:5000", as_name="tickets_live")
    """
    validate_options("publish", options)
    alias = AliasOptions.from_options(options).alias
    validate_override(force, reason)
    params = {"to": to, "as": as_name, "alias": alias, "force": force, "reason": reason}
    with open_model(name, "publish", params) as model:
        aliases = model.state.aliases
        original = model.resolve_version(aliases.get(str(version), version))
        manifest = model.deployments.read_deployment(original).manifest
        _require_publishable(model, original, manifest, force)
        with open_publish_target(as_name or name, to) as target:
            require_untrained_target(target)
            copy = _find_current_copy(model, original, target, alias)
            registry = str(target.connection)
        publication = Publication(
            version=original.number,
            registry=registry,
            name=as_name or name,
            inputs=tuple(sorted(manifest.inputs)),
        )
        if copy:
            copy_number = copy.number
        else:
            copy_number = _create_copy(model, original, manifest, publication, to, force, reason)
            with open_publish_target(publication.name, to) as target:
                target.deployments.version_store.set_alias(alias, copy_number)
            model.rename_run(manifest.until)
        return Published(
            name=name,
            version=original.number,
            registry=registry,
            target=publication.name,
            target_version=copy_number,
            alias=alias,
            new=copy is None,
        )


def _create_copy(
    model: ModelHandle,
    original: Version,
    manifest: Manifest,
    publication: Publication,
    to: str | None,
    force: bool,
    reason: str | None,
) -> int:
    """Create the copy and return its number. An event is logged first, in case of a crash."""
    _record_event(model, publication, f"Began to publish version {original.number}.", reason)
    override_note = _require_publishable(model, original, manifest, force)
    with open_publish_target(publication.name, to) as target:
        copy = copy_deployment(model, original, target)
        target.deployments.read_deployment(copy)
    publication = publication.replace(number=copy.number)
    summary = f"Published version {original.number} as {publication}{override_note}."
    _record_event(model, publication, summary, reason)
    _require_publishable(model, original, manifest, force)  # Rows may have been revoked meanwhile.
    return copy.number


def _find_current_copy(
    model: ModelHandle, original: Version, target: ModelHandle, alias: str
) -> Version | None:
    """Return the version of `target` that has `alias`, if it is an intact copy of `original`."""
    store = target.deployments.version_store
    number = store.get_aliases().get(alias)
    copy = store.get_version_without_search(number) if number else None
    if not copy or not is_published_copy(model, original, copy):
        return None
    try:
        target.deployments.read_deployment(copy)
    except IntegrityError:
        return None
    return copy


def _require_publishable(
    model: ModelHandle, version: Version, manifest: Manifest, force: bool
) -> str:
    remedy = f"Run 'tempreg promote {model.name}', and publish again."
    return require_safe_version(model.state, version.number, manifest, force=force, remedy=remedy)


@retry_on_conflict
def _record_event(
    model: ModelHandle, publication: Publication, summary: str, reason: str | None
) -> None:
    details = publication.model_dump()
    model.append_event(PUBLISH_EVENT, summary, model.state, always=True, reason=reason, **details)

"""`rollback`: restore an earlier champion, and hold promotion."""

from tempreg.errors import InputError
from tempreg.formatting import RESTART_NOTICE
from tempreg.lifecycle.promotion.gate import require_safe_version, validate_override
from tempreg.registry.aliases import mark_rolled_back
from tempreg.registry.model import ModelHandle, open_model, retry_on_conflict
from tempreg.registry.records.state import CHAMPION, REPLACED, UnsafeCause, describe_unsafe_causes
from tempreg.result import Result


class Rollback(Result):
    """The champion after `rollback`, and the reason for the promotion `hold`, if any."""

    name: str
    champion: int | None
    previous: int | None
    hold: str | None
    warnings: tuple[str, ...] = ()
    """The unsafe versions that were skipped, or the one that was forced."""

    def summary(self) -> str:
        """Format the new champion and the state of the hold."""
        if self.hold is None:
            return f"Promotion of {self.name} is not held. The next update may promote."
        previous = "" if self.previous is None else f"; it was {self.previous}"
        lines = [
            *self.warnings,
            f"The champion of {self.name} is version {self.champion}{previous}. {RESTART_NOTICE}",
            f"Promotion is held until 'tempreg rollback {self.name} --release'.",
        ]
        return "\n".join(lines)


def rollback(
    name: str,
    *,
    to: int | None = None,
    reason: str | None = None,
    release: bool = False,
    force: bool = False,
) -> Rollback:
    """Restore the previous champion, and hold promotion so that no update reverts that.

    Parameters
    ----------
    name : str
        The name of the registered model.
    to : int, optional
        An earlier champion's version. By default, the latest that was not itself rolled back and
        contains no revoked, banned, replaced or erased rows.
    reason : str, optional
        The reason to record in the model's history.
    release : bool, default False
        End the hold instead.
    force : bool, default False
        Accept a version that contains rows which amend replaced. Requires `reason`.

    Examples
    --------
    >>> tempreg.rollback("tickets", reason="too many complaints")
    """
    if release and to is not None:
        raise InputError("Give --to or --release, not both.")
    validate_override(force, reason)
    params = {"to": to, "reason": reason, "release": release, "force": force}
    with open_model(name, "rollback", params) as model:
        previous = model.state.aliases.get(CHAMPION)
        warnings = []
        if release:
            _release_hold(model, reason)
        else:
            warnings = _restore_champion(model, to, reason, force)
        model.sync_aliases()
        return Rollback(
            name=name,
            champion=model.state.aliases.get(CHAMPION),
            previous=previous,
            hold=model.state.hold_reason,
            warnings=tuple(warnings),
        )


@retry_on_conflict
def _release_hold(model: ModelHandle, reason: str | None) -> None:
    state = model.state.replace(hold_reason=None)
    model.append_event("release", "Promotion is no longer held.", state, reason=reason)


@retry_on_conflict
def _restore_champion(
    model: ModelHandle, to: int | None, reason: str | None, force: bool
) -> list[str]:
    """Record the rollback, and return its warnings."""
    state = model.state
    champion = state.aliases.get(CHAMPION)
    target, warnings = _find_previous_champion(model, force) if to is None else (int(to), [])
    if target not in {term.version for term in state.terms}:
        raise InputError(
            f"Version {target} was never the champion. Use 'tempreg promote --version'."
        )
    manifest = model.deployments.read_deployment(model.resolve_version(target)).manifest
    remedy = "Choose another with --to, or promote a challenger."
    override_note = require_safe_version(state, target, manifest, force=force, remedy=remedy)
    if override_note:
        warnings.append(f"Forced version {target}{override_note}.")
    if target != champion:
        state = mark_rolled_back(state).promote_version(target)
    hold_reason = reason or state.hold_reason or f"rolled back to version {target}"
    origin = "" if champion is None else f" from version {champion}"
    summary = f"Rolled back{origin} to version {target}{override_note}: {hold_reason}."
    model.append_event("rollback", summary, state.replace(hold_reason=hold_reason), reason=reason)
    return warnings


def _find_previous_champion(model: ModelHandle, force: bool) -> tuple[int, list[str]]:
    """Return the version to roll back to, and a warning for each unsafe one that is skipped."""
    state = model.state
    visited = {state.aliases.get(CHAMPION)}
    skipped_versions: dict[int, list[UnsafeCause]] = {}
    for term in reversed(state.terms):
        is_candidate = term.version not in visited and not term.rolled_back
        visited.add(term.version)
        if is_candidate and (version := model.deployments.version_store.get_version(term.version)):
            causes = state.find_unsafe_causes(model.deployments.read_manifest(version).inputs)
            if not causes or (force and causes == [REPLACED]):
                return term.version, _describe_skipped(skipped_versions)
            skipped_versions[term.version] = causes
    sentences = [
        f"{model.name} has no earlier champion that is still stored and safe.",
        *_describe_skipped(skipped_versions)[:1],
        "Promote a challenger instead.",
    ]
    if [REPLACED] in skipped_versions.values():
        sentences.append("To accept replaced rows, add --force and --reason.")
    raise InputError(" ".join(sentences))


def _describe_skipped(skipped_versions: dict[int, list[UnsafeCause]]) -> list[str]:
    return [
        f"Skipped version {version}, which {describe_unsafe_causes(causes)}."
        for version, causes in skipped_versions.items()
    ]

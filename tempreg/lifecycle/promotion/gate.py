"""Deciding whether an alias may move to a deployment, and recording the decision."""

from collections.abc import Iterator

from tempreg.errors import InputError, IntegrityError
from tempreg.lifecycle.promotion.evaluation import evaluate_challenger
from tempreg.lifecycle.results import GateResult
from tempreg.registry.aliases import ALIAS_EVENT, adopt_champion_recipe
from tempreg.registry.event_log import CommitConflictError
from tempreg.registry.model import ModelHandle
from tempreg.registry.records.deployment import Deployment, Manifest
from tempreg.registry.records.state import (
    CHALLENGER,
    CHAMPION,
    REPLACED,
    Decision,
    State,
    describe_unsafe_causes,
)
from tempreg.settings.gate import PromotionOptions


def evaluate_and_promote(
    model: ModelHandle,
    state: State,
    promotion: PromotionOptions,
    version_or_alias: str | int = CHALLENGER,
) -> GateResult:
    """Apply the gate to a deployment, record `state` with the decision, and move the alias."""
    version = model.resolve_version(state.aliases.get(str(version_or_alias), version_or_alias))
    challenger = model.deployments.read_deployment(version)
    alias = promotion.alias
    causes = state.find_unsafe_causes(challenger.manifest.inputs)
    fatal_violations = [
        f"it was trained on rows that have since been {cause}"
        for cause in causes
        if cause != REPLACED
    ]
    if not len(challenger.ensemble.voting_columns):
        fatal_violations.append("none of its heads votes")
    if state.aliases.get(alias) == version.number and not (causes or fatal_violations):
        model.append_event("settings", "The gate's policy changed.", state)
        model.sync_aliases()
        return GateResult(version=version.number, alias=alias, decision=None)

    notes: list[str] = []
    champion = _load_champion(model, state, version.number, notes)
    # No certificate covers amended rows, so a champion with replaced rows is still a baseline.
    has_baseline = champion is not None and not state.has_revoked_rows(champion.manifest.inputs)
    if champion and not has_baseline:
        notes.append("The champion holds revoked rows, so it is no baseline.")
    evaluation = evaluate_challenger(model, state, challenger, champion, has_baseline=has_baseline)
    violations = list(evaluation.violations)
    if REPLACED in causes:
        violations.append("it was trained on rows that have since been replaced by 'tempreg amend'")
    if alias == CHAMPION:
        violations += _check_hold_and_staleness(
            state, challenger, champion if has_baseline else None
        )
    violations += _check_manual_moves(model, state, alias, version.number)
    decision = Decision(
        version=version.number,
        alias=alias,
        promoted=not fatal_violations and (promotion.force or not violations),
        incumbent=state.aliases.get(CHAMPION),
        scored_on=evaluation.scored_on,
        figures=evaluation.metrics,
        lookback=evaluation.lookback,
        objections=(*fatal_violations, *violations),
        notes=(*notes, *evaluation.notes),
        reason=promotion.reason,
    )
    state = state.replace(decision=decision)
    if decision.promoted:
        state = state.replace(aliases={**state.aliases, alias: version.number})
        if alias == CHAMPION:
            state = _adopt_recipe(state, challenger).promote_version(version.number)
    event = "promote" if decision.promoted else "refuse"
    verb = "Refused" if not decision.promoted else "Forced" if violations else "Promoted"
    summary = f"{verb} version {version.number} as {alias}."
    if causes:
        summary += f" It {describe_unsafe_causes(causes)}."
    model.append_event(event, summary, state, reason=promotion.reason)
    change_count = len(model.reconciler.logged_aliases)
    model.sync_aliases()
    if decision.promoted and alias in model.reconciler.logged_aliases[change_count:]:
        raise CommitConflictError  # The alias was changed manually in between, so retry.
    model.deployments.version_store.set_tag(version, f"gate_{alias}", verb.lower())
    model.deployments.version_store.log_metrics(version, evaluation.scorecard, model.run.id)
    model.rename_run(challenger.manifest.until)
    return GateResult(version=version.number, alias=alias, decision=decision)


def _check_hold_and_staleness(
    state: State, challenger: Deployment, champion: Deployment | None
) -> Iterator[str]:
    if state.hold_reason is not None:
        yield f"promotion is held ({state.hold_reason}); 'tempreg rollback --release' ends the hold"
    parse = state.pinned.parse_period
    if champion and parse(challenger.manifest.until) < parse(champion.manifest.until):
        yield f"it ends at {challenger.manifest.until}, the champion at {champion.manifest.until}"


def _check_manual_moves(
    model: ModelHandle, state: State, alias: str, version: int
) -> Iterator[str]:
    """Yield a violation if promoting `version` would revert a manual change of `alias`."""
    current = state.aliases.get(alias)
    if alias == CHAMPION:
        reverts_change = current is not None and version < current and state.terms[-1].in_mlflow
    else:
        moves = (
            model.event_log.read_event(v).details
            for v in model.event_log.list_versions()
            if v.tags["event"] == ALIAS_EVENT
        )
        recent = (
            {"alias": move.alias, "old": move.old_number}
            for move in model.reconciler.unlogged_changes
        )
        reverts_change = any((m["alias"], m["old"]) == (alias, version) for m in (*moves, *recent))
    if reverts_change:
        yield f"that would undo a move of the alias {alias} in MLflow; use --force to do so"


def _adopt_recipe(state: State, champion: Deployment) -> State:
    if (adopted := adopt_champion_recipe(state, champion.manifest)) is None:
        raise InputError(
            f"That version has another recipe than the model, and lacks the periods after "
            f"{champion.manifest.until}. Run 'tempreg rebuild' to bring it up to date."
        )
    return adopted


def _load_champion(
    model: ModelHandle, state: State, challenger: int, notes: list[str]
) -> Deployment | None:
    number = state.aliases.get(CHAMPION)
    if number in (None, challenger):
        return None
    try:
        return model.deployments.read_deployment(model.resolve_version(str(number)))
    except (InputError, IntegrityError) as error:
        notes.append(f"The champion cannot be loaded, so it is no baseline: {error}")
        return None


def validate_override(force: bool, reason: str | None) -> None:
    """Raise `InputError` if `force` is given without a `reason`."""
    if force and not (reason or "").strip():
        raise InputError("--force needs a --reason, which goes into the model's history.")


def require_safe_version(
    state: State, version: int, manifest: Manifest, *, force: bool, remedy: str
) -> str:
    """Raise `InputError` if a version is unsafe. `force` overrides replaced rows, and no others.

    Returns
    -------
    str
        A clause for the event's summary that records the override, or '' if none was needed.
    """
    causes = state.find_unsafe_causes(manifest.inputs)
    if not causes:
        return ""
    if causes == [REPLACED]:
        if force:
            return f", although it {describe_unsafe_causes(causes)}"
        remedy += " To use it anyway, add --force and --reason."
    raise InputError(f"Version {version} {describe_unsafe_causes(causes)}. {remedy}")

"""Aliases that users change in MLflow, and those that a crash or a race leaves unapplied."""

import pytest
from mlflow import MlflowClient

import tempreg
from tempreg.lifecycle.promotion import gate
from tempreg.registry.event_log import EventLog
from tempreg.registry.mlflow.versions import VersionStore
from tests.lifecycle.support import (
    count_versions,
    format_month,
    generate_stream,
    get_alias_version,
    update_model,
)

FRAME = generate_stream(9, row_count=45)


def run_update(until, **options):
    return update_model(FRAME, until, size=2, **options)


def move_alias(version, alias_name="champion", name="m"):
    MlflowClient().set_registered_model_alias(name, alias_name, str(version))


def list_alias_changes():
    return [event.summary for event in tempreg.status("m").history if event.event == "alias"]


def run_before_champion_is_set(patch, action):
    """Run `action` once, after a promotion is logged and before its alias is set."""
    set_alias = VersionStore.set_alias
    actions = [action]

    def set_alias_after_action(version_store, alias_name, number):
        if alias_name == "champion" and actions:
            actions.pop()()
        set_alias(version_store, alias_name, number)

    patch.setattr(VersionStore, "set_alias", set_alias_after_action)


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.fixture(params=["format 2", "format 1"])
def format_patch(request, monkeypatch):
    """A patch that writes events as the parametrized format did, until it is undone."""
    with monkeypatch.context() as patch:
        if request.param == "format 1":
            append = EventLog.append_event
            patch.setattr(
                EventLog,
                "append_event",
                lambda log, event, run_id: append(log, event.replace(pending_aliases=None), run_id),
            )
            patch.setattr(EventLog, "mark_applied", lambda *_: None)
        yield patch


def test_move_to_previous_champion_is_rollback(registry, format_patch):
    run_update(5)
    run_update(6)
    format_patch.undo()
    move_alias(1)
    expected_counts = count_versions()
    status = tempreg.status("m")
    assert (status.champion.version, status.champion.in_mlflow) == (1, True)
    assert "Promotion is held: the alias champion was moved" in str(status)
    assert tempreg.verify("m").faults == ()
    assert count_versions() == expected_counts

    assert (run_update(7).ok, get_alias_version()) == (False, 1)
    assert list_alias_changes() == [
        "The alias champion was moved from version 2 to version 1 in MLflow."
    ]
    tempreg.rollback("m", release=True)
    assert (run_update(7).ok, get_alias_version()) == (True, 3)


def test_crash_is_repaired_and_later_identical_move_is_rollback(registry, format_patch):
    run_update(5)
    run_before_champion_is_set(format_patch, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_update(6)
    format_patch.undo()
    assert tempreg.status("m").left_behind == {"champion": 1}
    assert (run_update(6).ok, get_alias_version(), list_alias_changes()) == (True, 2, [])
    move_alias(1)
    assert (run_update(6).ok, get_alias_version()) == (False, 1)


def test_deleted_alias_stays_deleted_until_hold_ends(registry):
    run_update(5)
    MlflowClient().delete_registered_model_alias("m", "champion")
    assert not run_update(6).ok
    assert "champion" not in MlflowClient().get_registered_model("m").aliases
    assert tempreg.status("m").champion is None
    assert tempreg.rollback("m", to=1).champion == get_alias_version() == 1


@pytest.mark.parametrize("step", ["scoring", "logging"])
def test_move_during_update_takes_precedence(registry, monkeypatch, step):
    run_update(5)
    run_update(6)
    owner, name = (gate, "evaluate_challenger") if step == "scoring" else (EventLog, "append_event")
    original = getattr(owner, name)

    def move_then_call(*arguments, **keywords):
        if step == "scoring" or arguments[1].event_type == "promote":
            move_alias(1)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, move_then_call)
    assert (run_update(7).ok, get_alias_version(), len(list_alias_changes())) == (False, 1, 1)


def test_stale_alias_write_is_not_rollback(registry, monkeypatch):
    run_update(5)
    run_before_champion_is_set(monkeypatch, lambda: run_update(7))
    run_update(6)
    assert (get_alias_version(), list_alias_changes(), tempreg.status("m").hold) == (3, [], None)


@pytest.mark.parametrize("is_outdated", [False, True])
def test_move_to_rebuilt_version_adopts_recipe_or_holds_promotion(registry, is_outdated):
    run_update(5)
    tempreg.rebuild("m", learner="logistic", promote=False)
    if is_outdated:
        run_update(6, promote=False)
    move_alias(2)
    assert run_update(6, learner=None).ok != is_outdated
    assert tempreg.load("m").manifest.pinned.recipe.learner == "logistic"


def test_rerun_keeps_forward_move_and_staging_move(registry):
    run_update(5)
    run_update(6, alias="staging")
    move_alias(1, "staging")
    assert (run_update(6, alias="staging").ok, get_alias_version("staging")) == (False, 1)
    move_alias(2)
    assert tempreg.status("m").hold is None
    assert "would undo a move" in str(tempreg.promote("m", version=1))
    assert get_alias_version() == 2


def test_foreign_version_stays_champion(registry):
    run_update(5)
    (registry / "foreign").mkdir()
    move_alias(MlflowClient().create_model_version("m", str(registry / "foreign")).version)
    assert "Champion: version 2, which cannot be read" in str(tempreg.status("m"))
    assert (run_update(6).ok, get_alias_version()) == (False, 2)


def test_revoke_lists_all_aliases_and_move_to_revoked_version_is_kept(registry):
    run_update(5)
    move_alias(1, "canary")
    move_alias(2, "probe", "m_heads")
    message = str(tempreg.revoke("m", format_month(5), reason="spam"))
    assert all(name in message for name in ("m@champion", "m@canary", "m_heads@probe"))
    assert tempreg.promote("m").ok
    move_alias(1)
    assert tempreg.status("m").champion.withdrawn == ("revoked",)
    result = tempreg.revoke("m", format_month(5), reason="spam")
    assert (result.ok, get_alias_version()) == (False, 1)
    assert "--release" in str(result)

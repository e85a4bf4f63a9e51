import json

import numpy as np
import pandas as pd
import pytest

from tempreg.cli import main
from tempreg.ensemble.ensemble import Ensemble
from tempreg.errors import InputError
from tempreg.evaluation.attack.workflow import attack
from tempreg.evaluation.tickets import generate_tickets

POINT_OPTIONS = {"features": ["x", "y"], "label": "kind", "time": "step", "period": "index"}
POINT_OPTIONS |= {"learner": "lda"}

pytestmark = pytest.mark.usefixtures("registry")


def generate_points(period_count=12, row_count=60, deviation=0.8):
    """Return three overlapping clusters, so that the heads disagree and the radii vary."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=period_count * row_count)
    x, y = np.array([[0, 0], [2, 0], [0, 2]])[labels].T + rng.normal(0, deviation, (2, len(labels)))
    step = np.arange(len(labels)) // row_count
    vendor = np.arange(len(labels)) % 4
    return pd.DataFrame(
        {"x": x, "y": y, "kind": np.array([*"abc"])[labels], "step": step, "vendor": vendor}
    )


def index_trials(result):
    trials = pd.DataFrame([trial.model_dump() for trial in result.trials])
    return trials.set_index(["attack", "defence", "budget"]).sort_index()


def test_text_attacks_succeed_against_undefended_model_only():
    result = attack(generate_tickets(6, 60), text="text", label="team", time="date", size=5)
    trials = index_trials(result)
    assert (result.period, result.rows, result.ok) == ("2023-06", 60, True)
    assert sorted(set(trials.index.get_level_values("budget"))) == [1, 2]
    for name in ("flip", "flood", "backdoor", "invent"):
        undefended, vote = (trials.loc[name, defence, 1] for defence in ("undefended", "vote"))
        assert undefended.success > 0.3
        assert vote.success < 0.1
        assert vote.certified > 30
    assert trials.loc["delete", "undefended", 2].accuracy > 0.6
    assert "flood, last 2" in str(result)


@pytest.mark.parametrize(
    "options",
    [
        {"size": 7},
        {"size": 6, "coverage": 3, "lag": 1},
        {"size": 9, "labels": ["c", "a", "b"]},
        {"size": 14},
    ],
)
def test_only_uncertified_predictions_change(options):
    data = generate_points().query("step != 8")
    result = attack(data, earliness=7, duration=4, flood_factor=20, **POINT_OPTIONS, **options)
    vote = index_trials(result).xs("vote", level="defence")
    assert result.certified_changed == 0
    assert ("vote: " in str(result)) == ("coverage" not in options)  # Period 8's head abstains.
    assert vote.query("certified > 0").changed.sum() > 0
    assert set(vote.threat) == {"earliness", "duration"}
    assert vote.loc["flip"].query("budget == 7").success.item() > 0.5
    assert (vote.loc["invent"].success.max() == 0) == ("labels" in options)


def test_filters_stop_flood_that_unfiltered_vote_does_not():
    data = generate_points(8, 480, deviation=0.4)
    options = {"size": 7, "source": "vendor", "earliness": 7, "flood_factor": 10}
    trials = index_trials(attack(data, attack="flood", **POINT_OPTIONS, **options)).loc["flood"]
    assert trials.loc["vote", 7].success > 0.9
    assert trials.loc["source filter", 7].success == 0
    assert trials.loc["period filter", 7].success == 0


def test_command_exits_3_when_certificate_fails(tmp_path, capsys, monkeypatch):
    generate_points().to_csv(data := tmp_path / "points.csv", index=False)
    command = f"attack --data {data} --features x,y --label kind --time step --period index"
    command += f" --size 5 --earliness 3 --attack flip,delete --json --output {tmp_path}/trials.csv"
    assert main(command.split()) == 0
    output = json.loads(capsys.readouterr().out)
    assert len(pd.read_csv(tmp_path / "trials.csv")) == len(output["trials"]) == 2 * 3 * 4

    def overstate_radii(ensemble, votes, certify=Ensemble.certify_votes):
        certificates = certify(ensemble, votes)
        return certificates._replace(earliness=certificates.earliness + 1)

    monkeypatch.setattr(Ensemble, "certify_votes", overstate_radii)
    assert main(command.split()) == 3
    assert json.loads(capsys.readouterr().out)["certified_changed"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attack": "backdoor"}, "needs --text"),
        ({"attack": "bribe"}, "--attack"),
        ({"target": "d"}, "not a label"),
        ({"until": "11"}, "no rows in 12 to predict"),
        ({"lag": 20}, "No head has rows"),
        ({"min_rows": 100}, "Every head abstains"),
        ({"flood_factor": 10**7}, "Give --flood-factor"),
        ({"size": 60_000}, "the limit is 1,000"),
        ({"earlyness": 2}, "Did you mean 'earliness'"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(InputError, match=message):
        attack(generate_points(), **POINT_OPTIONS, **options)


def test_output_cannot_overwrite_input(registry):
    generate_points().to_csv("points.csv")
    with pytest.raises(InputError, match="among the inputs"):
        attack("points.csv", registry / "points.csv", **POINT_OPTIONS)


def test_undefended_model_persists_when_all_voting_periods_are_deleted():
    trials = index_trials(
        attack(generate_points(), attack="delete", size=2, earliness=2, **POINT_OPTIONS)
    )
    assert trials.loc["delete", "undefended", 2].accuracy > 0.7
    assert trials.loc["delete", "vote", 2].accuracy == 0


def test_source_groups_stop_vendor_that_poisons_every_period():
    data = generate_points(5, 300).assign(vendor=lambda rows: np.maximum(rows.index % 10 - 3, 0))
    options = {"source": "vendor", "source_groups": range(7), "size": 4}
    result = attack(data, attack=["vendor", "flood"], flood_factor=5, **POINT_OPTIONS, **options)
    trials = index_trials(result)
    ungrouped, grouped = (trials.loc["vendor", defence, 1] for defence in ("vote", "source groups"))
    assert result.ok
    assert (ungrouped.certified, ungrouped.threat) == (0, "sources")
    assert ungrouped.success > 3 * grouped.success
    assert grouped.certified > 200
    assert "vendor, 2 sources" in str(result)


def test_adaptive_vendor_passes_filter_that_rejects_naive_vendor():
    options = {"source": "vendor", "size": 2, "vendors": 1}
    trials = index_trials(
        attack(generate_points(3, 1600), attack=["vendor", "adaptive"], **POINT_OPTIONS, **options)
    )
    naive, adaptive = (trials.loc[name, "source filter", 1] for name in ("vendor", "adaptive"))
    unfiltered = trials.loc["adaptive", "vote", 1]
    assert naive.success < trials.loc["vendor", "vote", 1].success / 3
    assert adaptive.changed == unfiltered.changed > 0
    assert unfiltered.success < trials.loc["vendor", "vote", 1].success


def test_attack_on_detector_targets_negative_label():
    result = attack(
        generate_points(8), positive="c", size=7, attack="flood", flood_factor=3, **POINT_OPTIONS
    )
    assert result.ok
    assert result.target != "c"
    assert result.accuracy["vote"] > 0.75
    assert index_trials(result).loc["flood", "vote", 1].certified > 30


def test_reference_rows_used_in_training_are_not_scored():
    rows = generate_points()
    options = POINT_OPTIONS | {"attack": "flip", "size": 3, "train_on_reference": True}
    with pytest.raises(InputError, match="Give them with --reference"):
        attack(rows, **options)
    assert attack(rows, source="vendor", reference=rows[-25:], **options).rows == 35

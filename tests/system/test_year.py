"""A year of weekly updates, with everything that happens to a model in it."""

import mlflow
import pandas as pd
import pytest

import tempreg
from tempreg.data.period import Period
from tempreg.evaluation.tickets import generate_tickets
from tests.lifecycle.support import TEXT, get_weight_digests

pytestmark = pytest.mark.system

FIRST = Period.parse("2023-W01", "week")
TEAMS = ["account", "billing", "returns", "shipping", "technical"]
ENCODER = "sentence-transformers/all-MiniLM-L12-v2"
SETTINGS = TEXT | {"id": "ticket", "source": "vendor", "period": "week", "size": 20}


def format_week(number):
    return str(FIRST + number - 1)


def test_incremental_updates_match_single_update(registry):
    rows = generate_tickets(periods=53, rows_per_period=28, unit="week")
    rows = rows.assign(ticket=rows.index, date=pd.to_datetime(rows.date))
    rows["week"] = (rows.date - pd.Timestamp("2023-01-02")).dt.days // 7 + 1
    rows.loc[(rows.week >= 44) & (rows.ticket % 7 == 0), "team"] = "privacy"
    late = rows[(rows.week == 10) & (rows.ticket % 4 == 0)]
    vouched = rows[(rows.week == 35) & (rows.ticket % 4 == 0)]
    erased = rows[rows.week.isin([34, 37]) & (rows.ticket % 9 == 0)]
    backdated = rows[rows.week == 40].assign(team="billing", ticket=lambda r: r.ticket + 10_000)
    banned = rows.vendor.iloc[0]
    written = rows.drop([*late.index, *vouched.index])
    exports = registry / "exports"
    exports.mkdir()

    def export(name, some):
        some.to_csv(exports / f"{name}.csv", index=False)

    def check_result(result, ok=True):
        assert result.ok == ok, result
        assert len(mlflow.pyfunc.load_model("models:/t@champion").predict(rows[["text"]][:2])) == 2
        assert tempreg.verify("t").faults == ()
        return result

    exported = pd.Timestamp.min
    for number in range(1, 53):
        # The job runs on Wednesdays: on all exports so far, some of them cumulative.
        wednesday = pd.Timestamp("2023-01-04") + pd.Timedelta(weeks=number)
        since = pd.Timestamp.min if number % 10 == 0 else exported
        export(number, written[(written.date >= since) & (written.date < wednesday)])
        exported = wednesday
        options = {}
        if number == 1:
            options = SETTINGS | {"labels": TEAMS}
        elif number == 5:
            # This export alone lacks the start of the week, which stays open for the next run.
            alone = tempreg.train("t", exports / "5.csv", until=format_week(5))
            assert alone.intake.newly_open == (format_week(5),)
        elif number == 12:
            export("late", late)
            options = {"late_rows": "arrival", "settle": 1}
        elif number == 13:
            options = {"late_rows": "report"}
        elif number == 43:
            options = {"labels": [*TEAMS, "privacy"]}
        elif number == 46:
            export("backdated", backdated)
        result = tempreg.update("t", exports, until=format_week(number), **options)
        assert (result.ok, result.trained) == (True, (format_week(number),)), result

        if number == 12:
            assert check_result(result).intake.counted_on_arrival == len(late)
        elif number == 30:
            check_result(tempreg.prune("t", keep=3))
        elif number == 36:
            export("vouched", vouched)
            assert check_result(tempreg.amend("t", exports, format_week(35))).trained == (
                format_week(35),
            )
        elif number == 38:
            assert check_result(tempreg.forget("t", erased.ticket, confirm=True)).found == len(
                erased
            )
        elif number == 41:
            check_result(tempreg.revoke("t", format_week(39), reason="spam"), ok=False)
            check_result(tempreg.revoke("t", source=banned, reason="spam"), ok=False)
            check_result(tempreg.promote("t"))
        elif number == 42:
            check_result(tempreg.relabel("t", {"returns": "shipping"}, retire="account"))
        elif number == 45:
            assert "privacy" in check_result(result).deployment.young_labels
        elif number == 47:
            assert list(result.intake.differences) == [format_week(40)]
            check_result(tempreg.rebuild("t", exports, encoder=ENCODER))
        elif number == 49:
            check_result(tempreg.rollback("t"))
            check_result(tempreg.rollback("t", release=True))
    check_result(tempreg.prune("t", keep=1))
    assert {"amend", "forget", "erase", "revoke", "relabel", "rebuild", "rollback", "prune"} <= {
        event.event for event in tempreg.status("t").history
    }

    final = rows[(rows.week != 39) & (rows.vendor != banned)].drop(erased.index, errors="ignore")
    tempreg.update(
        "whole",
        final,
        **SETTINGS,
        labels=[*TEAMS, "privacy"],
        encoder=ENCODER,
        until=format_week(52),
    )
    tempreg.relabel("whole", {"returns": "shipping"}, retire="account")
    assert get_weight_digests("t") == get_weight_digests("whole")
    assert tempreg.load("t").predict(rows).equals(tempreg.load("whole").predict(rows))

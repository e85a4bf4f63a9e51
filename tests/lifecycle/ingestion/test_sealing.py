"""Sealing of inputs that are not aligned with periods, and of late rows."""

from datetime import UTC, datetime

import pandas as pd
import pytest

import tempreg
from tempreg.data.period import Period
from tests.lifecycle.support import (
    NUMERIC,
    count_versions,
    format_month,
    generate_stream,
    get_weight_digests,
    mark_months,
    shift_labels,
    update_model,
)

FRAME = generate_stream()


def select_until_day(day):
    return FRAME[FRAME.date <= day]


def test_cumulative_incremental_and_mixed_inputs_give_same_heads(registry):
    (registry / "both").mkdir()
    for number in (5, 6):
        cumulative = FRAME[mark_months(FRAME, *range(1, number + 1))]
        incremental = cumulative if number == 5 else FRAME[mark_months(FRAME, number)]
        cumulative.to_csv(f"both/all-{number}.csv", index=False)
        incremental.to_parquet(f"both/new-{number}.parquet")
        for name, data in {"a": cumulative, "b": incremental, "c": "both"}.items():
            update_model(data, until=number, name=name, size=3)
    assert get_weight_digests("a") == get_weight_digests("b") == get_weight_digests("c")


def test_period_stays_open_when_pending_rows_are_missing(registry):
    assert update_model(select_until_day("2023-07-10"), size=2).intake.pending == 36
    remaining_rows = FRAME[FRAME.date > "2023-07-10"]
    result = tempreg.update("m", remaining_rows, until=format_month(7))
    assert not result.ok
    assert "earlier inputs had 36 of its rows" in result.intake.open[format_month(7)]
    assert (
        tempreg.update("m", select_until_day("2023-07-10"), until=format_month(7)).intake.open == {}
    )
    update_model(FRAME, size=2, until=7, name="whole")
    assert get_weight_digests() == get_weight_digests("whole")


def test_allow_partial_seals_and_reports_missing_rows(registry):
    update_model(select_until_day("2023-07-10"), size=2)
    result = tempreg.update(
        "m", FRAME[FRAME.date > "2023-07-10"], until=format_month(7), allow_partial=True
    )
    assert (result.intake.used, result.intake.went_missing) == (54, 36)


@pytest.mark.parametrize("last_day", ["2023-06-30", "2023-07-03"])
def test_undersized_period_stays_open_without_blocking_later_periods(registry, last_day):
    update_model(select_until_day("2023-06-30"), size=3)
    truncated = pd.concat([select_until_day(last_day), FRAME[mark_months(FRAME, 8)]])
    incomplete_result = tempreg.update("m", truncated, until=format_month(7))
    assert not incomplete_result.ok
    assert "each of the 6 periods before it has at least 90" in str(incomplete_result)
    next_result = tempreg.update("m", truncated, until=format_month(8))
    assert next_result.ok
    assert next_result.trained == (format_month(8),)
    assert list(next_result.intake.open) == [format_month(7)]
    update_model(truncated, size=3, until=8, name="short")
    assert get_weight_digests() == get_weight_digests("short")

    completed_result = tempreg.update("m", FRAME[mark_months(FRAME, 7)], until=format_month(8))
    assert (completed_result.intake.open, completed_result.trained) == ({}, (format_month(7),))
    update_model(FRAME, size=3, until=8, name="whole")
    assert get_weight_digests() == get_weight_digests("whole")


def test_empty_periods_stay_open_until_allow_partial(registry):
    update_model(FRAME, size=4, until=5)
    with_gap = FRAME[~mark_months(FRAME, 6, 7)]
    assert list(tempreg.update("m", with_gap, until=format_month(8)).intake.open) == [
        format_month(6),
        format_month(7),
    ]
    assert (
        tempreg.update("m", with_gap, until=format_month(8), allow_partial=True).intake.open == {}
    )
    assert tempreg.update("m", FRAME, until=format_month(8)).trained == ()


def test_inflated_earlier_periods_keep_period_open_without_changing_its_head(registry):
    inflated = pd.concat([FRAME, *[FRAME[mark_months(FRAME, 1, 2)]] * 10])
    for name, rows in {"clean": FRAME, "flooded": inflated}.items():
        update_model(rows, until=2, size=3, name=name)
        result = tempreg.update(name, rows, until=format_month(3))
    assert list(result.intake.open) == [format_month(3)]
    assert (
        get_weight_digests("clean")[format_month(3)]
        == get_weight_digests("flooded")[format_month(3)]
    )


def test_many_future_rows_do_not_block_new_model(registry):
    update_model(FRAME[mark_months(FRAME, 1)], until=1, size=12)
    inflated = pd.concat([FRAME[mark_months(FRAME, 2)], *[FRAME[mark_months(FRAME, 8)]] * 10])
    assert tempreg.update("m", inflated, until=format_month(2)).trained == (format_month(2),)


@pytest.mark.parametrize(
    ("period", "zone", "occurs"),
    [
        (Period.parse("2023-03-26T02", "hour"), "Europe/Berlin", False),
        (Period.parse("2023-03-26T03", "hour"), "Europe/Berlin", True),
        (Period.parse("2023-10-29T02", "hour"), "Europe/Berlin", True),
        (Period.parse("2023-10-01T02", "hour"), "Australia/Lord_Howe", True),
        (Period.parse("2011-12-30", "day"), "Pacific/Apia", False),
    ],
)
def test_period_skipped_by_offset_change_does_not_occur(period, zone, occurs):
    assert period.occurs_in(zone) == occurs


def test_hour_skipped_by_daylight_saving_is_not_left_open(registry):
    hours = pd.date_range("2023-03-18", "2023-03-27", freq="h", tz="UTC").repeat(20)
    rows = generate_stream(1, row_count=len(hours)).assign(date=hours)
    options = {"period": "hour", "timezone": "Europe/Berlin", "size": 3}
    tempreg.update("m", rows, **NUMERIC, **options, until="2023-03-26T01")
    assert tempreg.update("m", rows, until="2023-03-26T04").intake.open == {}


@pytest.mark.parametrize("options", [{}, {"id": "key"}])
def test_sealed_rows_are_located_among_added_rows(registry, options):
    update_model(FRAME, size=2, **options)
    backdated = shift_labels(FRAME, FRAME.index >= 0).assign(date=FRAME.date + "T12:00")
    tempreg.update("m", pd.concat([FRAME, backdated]), until=format_month(6), size=5)
    update_model(FRAME, name="whole", **options)
    assert get_weight_digests() == get_weight_digests("whole")


def test_larger_size_without_sealed_rows_raises(registry):
    update_model(FRAME, size=2)
    before = count_versions()
    with pytest.raises(tempreg.InputError, match=r"lacks 1 of the 90 rows .* for 2023-02"):
        tempreg.update("m", FRAME.drop(index=100), until=format_month(6), size=5)
    with pytest.raises(tempreg.InputError, match="sealed for 2023-02, and they are not stored"):
        tempreg.deploy("m", size=5)
    assert count_versions() == before


def test_ban_applies_to_unstored_rows_with_or_without_them_in_input(registry):
    remaining_rows = FRAME[FRAME.vendor != "v1"]
    update_model(remaining_rows, name="rest", source="vendor")
    for name, export in {"kept": FRAME, "deleted": remaining_rows}.items():
        update_model(FRAME, size=2, name=name, source="vendor")
        tempreg.revoke(name, source="v1", reason="spam")
        tempreg.update(name, export, until=format_month(6), size=5)
        assert get_weight_digests(name) == get_weight_digests("rest")


@pytest.mark.parametrize("revoke", [True, False])
def test_replaced_rows_are_never_ingested_again(registry, revoke):
    poison = generate_stream(4, seed=9).tail(90)
    export = pd.concat([FRAME, shift_labels(poison, poison.index >= 0)])
    update_model(export, until=5, size=3, late_rows="arrival")
    if revoke:
        tempreg.revoke("m", format_month(4), reason="poisoned")
    tempreg.amend("m", FRAME, format_month(4), replace=True)
    assert "90 rows stay out" in str(tempreg.amend("m", export, format_month(4)))
    with pytest.raises(tempreg.InputError, match="90 of these rows of 2023-04 were replaced"):
        tempreg.amend("m", export, format_month(4), replace=True)
    assert tempreg.update("m", export, until=format_month(6)).intake.excluded == 90
    update_model(FRAME, size=3, name="whole")
    assert get_weight_digests() == get_weight_digests("whole")


def test_relabel_declares_disputed_spelling(registry):
    uppercase = FRAME.assign(
        kind=FRAME.kind.where(mark_months(FRAME, 4, 5), FRAME.kind.str.upper())
    )
    assert "disagree on the spelling of 'ant'" in str(update_model(uppercase, until=6, size=3))
    assert tempreg.load("m").labels == ["ant", "bee", "cat"]
    tempreg.relabel("m", {"ant": "Ant"})
    assert tempreg.load("m").labels == ["Ant", "bee", "cat"]


def test_first_run_rejects_truncated_last_period(registry):
    with pytest.raises(tempreg.InputError, match="use --until 2023-06"):
        update_model(select_until_day("2023-07-03"), until=7)


def test_inflated_period_does_not_block_next_period(registry):
    inflated = pd.concat([FRAME[mark_months(FRAME, 6)]] * 100)
    update_model(pd.concat([FRAME, inflated]), size=3)
    assert tempreg.update("m", FRAME[mark_months(FRAME, 7)], until=format_month(7)).trained == (
        format_month(7),
    )


def test_default_end_is_last_finished_period_minus_settle(registry):
    finished = Period.last_finished("year", "UTC")
    year = datetime.now(UTC).year
    years = [year - 4, year - 3, year - 2, year - 1, year, 2199]
    frame = pd.concat(generate_stream(1, seed=y).assign(date=f"{y}-01-01") for y in years)
    result = tempreg.update("m", frame, **NUMERIC, period="year", size=3, settle=1)
    assert result.deployment.period_end == str(finished - 1)
    assert result.intake.pending == 270
    assert tempreg.update("m", frame).trained == ()
    assert tempreg.update("m", frame, settle=0).trained == (str(finished),)


def test_late_rows_count_once_in_arrival_period(registry):
    late = generate_stream(3, row_count=10, seed=7).tail(10)
    update_model(FRAME, size=3, until=4, late_rows="arrival")
    before = get_weight_digests()
    all_rows = pd.concat([FRAME, late])
    result = tempreg.update("m", all_rows, until=format_month(5))
    assert (result.intake.counted_on_arrival, result.intake.used) == (10, 100)
    assert get_weight_digests()[format_month(3)] == before[format_month(3)]
    result = tempreg.update("m", all_rows, until=format_month(6))
    assert (result.intake.counted_on_arrival, result.intake.used) == (0, 90)
    assert not result.intake.differences


def test_amend_retrains_exactly_the_heads_that_cover_the_period(registry):
    late = generate_stream(4, row_count=10, seed=7)
    update_model(FRAME, until=7, coverage=2)
    result = tempreg.amend("m", late, format_month(4))
    assert result.trained == (format_month(4), format_month(5))
    update_model(pd.concat([FRAME, late[mark_months(late, 4)]]), until=7, coverage=2, name="whole")
    assert get_weight_digests() == get_weight_digests("whole")
    assert [row.period for row in tempreg.status("m").periods if row.amended] == [format_month(4)]
    before = count_versions()
    assert "already has these rows" in str(tempreg.amend("m", late, format_month(4)))
    assert count_versions() == before


@pytest.mark.parametrize(("options", "replace"), [({"id": "key"}, False), ({}, True)])
def test_amend_corrects_rows_by_id_or_by_replacing_the_period(registry, options, replace):
    is_mislabelled = mark_months(FRAME, 5) & (FRAME.index % 4 == 0)
    update_model(shift_labels(FRAME, is_mislabelled), size=3, **options)
    tempreg.amend(
        "m", FRAME if replace else FRAME[is_mislabelled], format_month(5), replace=replace
    )
    update_model(FRAME, size=3, name="whole", **options)
    assert get_weight_digests() == get_weight_digests("whole")


def test_amend_and_rebuild_accept_parse_options(registry):
    update_model(FRAME)
    localized = FRAME.assign(date=pd.to_datetime(FRAME.date).dt.strftime("%d/%m/%Y"))
    localized.to_csv("typed.csv", sep=";", decimal=",", index=False)
    parse_options = {"time_format": "day-first", "decimal": ","}
    assert "already has these rows" in str(
        tempreg.amend("m", "typed.csv", format_month(4), **parse_options)
    )
    assert tempreg.rebuild("m", "typed.csv", learner="logistic", **parse_options).ok
    recipe = tempreg.load("m").manifest.pinned.recipe
    assert (recipe.time_format, recipe.decimal) == ("iso", ".")


def test_amend_rejects_unsealed_absent_and_unstored_periods(registry):
    update_model(FRAME, size=2)
    with pytest.raises(tempreg.InputError, match="2023-07 is not sealed yet"):
        tempreg.amend("m", FRAME, format_month(7))
    with pytest.raises(tempreg.InputError, match="no rows of 2023-05"):
        tempreg.amend("m", FRAME[mark_months(FRAME, 6)], "2023-05..2023-06", replace=True)
    with pytest.raises(tempreg.InputError, match="2023-01 are not stored"):
        tempreg.amend("m", FRAME, format_month(1))

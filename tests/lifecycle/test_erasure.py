"""After `forget`, no copy of a row remains or is stored again, unless the receipt lists it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

import tempreg
from tempreg.registry.records import row_digests
from tests.lifecycle.support import (
    FEATURES,
    encode_feature_vectors,
    find_files_containing,
    format_month,
    generate_stream,
    list_versions,
    run_cli,
    shift_labels,
    update_model,
)

FRAME = generate_stream(5, row_count=30)
WITHOUT_IDS = FRAME.iloc[::2][[*FEATURES, "kind"]]
PERSON = "person@example.org"


@pytest.mark.parametrize(
    "set_name", ["validation", pytest.param("reference", marks=pytest.mark.system)]
)
def test_erased_rows_stay_removed_from_sets_without_ids(registry, set_name):
    """The rows are older than the vote, in the vote, and pending."""
    erased = FRAME.iloc[[0, 90, 120]]
    markers = encode_feature_vectors(erased)
    update_model(FRAME, until=4, size=2, id="key", **{set_name: WITHOUT_IDS})
    assert all(map(find_files_containing, markers))
    assert tempreg.forget("m", erased.key, confirm=True).ok
    assert find_files_containing(*markers) == []

    tempreg.update("m", FRAME, until=format_month(5), **{set_name: WITHOUT_IDS})
    tempreg.rebuild("m", learner="logistic", **{set_name: WITHOUT_IDS})
    tempreg.promote("m", validation=WITHOUT_IDS)
    assert find_files_containing(*markers) == []
    assert all(map(find_files_containing, encode_feature_vectors(FRAME.iloc[[2, 92, 122]])))


@pytest.mark.system
def test_receipt_lists_set_without_ids_until_row_contents_are_known(registry, monkeypatch):
    serialize = row_digests.save
    with monkeypatch.context() as patch:  # Format 2 listed no contents.
        patch.setattr(
            row_digests,
            "save",
            lambda arrays: serialize({key: arrays[key] for key in arrays if "contents" not in key}),
        )
        update_model(FRAME, until=4, size=1, id="key", validation=WITHOUT_IDS)
    receipt = tempreg.forget("m", FRAME.key[:1], confirm=True)
    (validation,) = (
        row_set for row_set in list_versions("m_data") if row_set.tags["kind"] == "validation"
    )
    assert not receipt.ok
    assert receipt.unsearched_sets == (f"m_data version {validation.version}",)

    tempreg.update("m", FRAME, until=format_month(4), full_scan=True)
    assert tempreg.forget("m", FRAME.key[:1], confirm=True).ok
    assert find_files_containing(*encode_feature_vectors(FRAME[:1])) == []


@pytest.mark.system
def test_input_row_with_erased_id_does_not_change_reference_set(registry):
    update_model(FRAME, until=4, size=1, id="key", reference=WITHOUT_IDS)
    assert tempreg.forget("m", ["unseen"], confirm=True).ok
    forged = FRAME[:1].assign(key="unseen", date=f"{format_month(5)}-01")
    options = {"until": format_month(5), "reference": WITHOUT_IDS}
    assert tempreg.update("m", pd.concat([FRAME, forged]), **options).trained == (format_month(5),)
    assert tempreg.update("m", FRAME, **options).trained == ()


@pytest.mark.system
def test_pruned_rows_still_identify_published_copy_and_source(registry):
    frame = FRAME.assign(vendor=FRAME.vendor.mask(FRAME.index == 1, "early"))
    update_model(frame, until=1, size=1, id="key", source="vendor")
    tempreg.publish("m", as_name="live")
    tempreg.update("m", frame, until=format_month(3))
    tempreg.prune("m", 1)
    assert tempreg.forget("m", [frame.key[40]]).published == ()
    (copy,) = tempreg.forget("m", [frame.key[0]], confirm=True).published
    assert copy.startswith("live version 1")
    assert tempreg.revoke("m", source="early", reason="spam").published == (copy,)
    assert tempreg.update("m", frame, until=format_month(3), size=3).ok
    assert [slot.rows for slot in tempreg.load("m").manifest.slots] == [28, 30, 30]


@pytest.fixture
def personal_keys(registry):
    """Train a model whose filter drops the source `PERSON`, and return that source's keys."""
    frame = generate_stream(2, row_count=480).assign(
        vendor=lambda rows: np.array([*"abc", PERSON])[rows.index % 4]
    )
    is_personal = frame.vendor == PERSON
    result = update_model(
        shift_labels(frame, is_personal), until=2, size=2, id="key", source="vendor"
    )
    assert PERSON in str(result)
    return frame.key[is_personal]


def test_name_of_erased_source_is_in_no_file(personal_keys):
    assert PERSON in str(tempreg.status("m"))
    MlflowClient().delete_model_version("m_heads", "1")
    assert tempreg.forget("m", personal_keys, confirm=True).ok
    assert find_files_containing(PERSON.encode()) == []


@pytest.mark.system
def test_receipt_lists_records_that_retain_source_name(personal_keys, capsys):
    tempreg.revoke("m", format_month(2), source=PERSON, reason="spam")
    assert tempreg.forget("m", personal_keys[:1], confirm=True).ok
    Path("ids.txt").write_text("\n".join(personal_keys))
    exit_code, output, _ = run_cli(capsys, f"forget m --ids ids.txt --yes --reason from:{PERSON}")
    assert exit_code == 3
    assert "the revocation, in m_log" in output
    assert "the --reason of m_log version" in output
    assert PERSON not in output.partition("m holds")[2]


@pytest.mark.system
def test_format_2_summaries_are_redacted_and_deleted_heads_reported(personal_keys, monkeypatch):
    client = MlflowClient()
    run_id = list_versions("m")[0].run_id
    summary = "Trained 2 heads.\n{}Version 1 (new).\n"
    line = f"  Untrusted sources left out: 2023-01 ({PERSON}).\n"
    client.log_text(run_id, summary.format(line), "summary.txt")
    receipt = {"update": {"deployment": {"dropped_sources": {"2023-01": [PERSON]}}}}
    client.log_dict(run_id, receipt, "receipt.json")
    client.delete_run(run_id)
    client.delete_model_version_tag("m_log", "1", "format")
    for version in ("1", "2"):
        client.set_model_version_tag("m_heads", version, "format", "2")
    client.set_model_version_tag("m_heads", "2", "dropped_sources", PERSON)
    client.delete_model_version("m_heads", "1")

    free_pages, deleted_tags = tempreg.forget("m", personal_keys, confirm=True).names_left
    assert "free pages" in free_pages
    assert "tags of m_heads version 1," in deleted_tags
    assert set(find_files_containing(PERSON.encode())) <= {"mlflow.db"}
    assert Path(client.download_artifacts(run_id, "summary.txt")).read_text() == summary.format("")

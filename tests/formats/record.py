"""Records a small registry in today's format: ``python -m tests.formats.record``.

Run it once for each new format. The archives of earlier ones never change.
"""

import json
import os
import tempfile
import zipfile
from pathlib import Path

import pandas as pd
from mlflow import MlflowClient

import tempreg
from tempreg.evaluation.tickets import generate_tickets
from tempreg.registry.records.base import FORMAT_VERSION
from tests.lifecycle.support import (
    FEATURES,
    TEXT,
    format_month,
    generate_stream,
    get_artifact_directory,
    list_versions,
)


def create_models():
    rows = generate_stream(7, row_count=24).assign(
        shade=lambda frame: frame.kind.str[0].where(frame.x1 > 0)
    )
    rows.loc[::11, "x2"] = None
    rows.to_csv("table.csv", index=False)
    schema_options = {
        "features": [*FEATURES, "shade"],
        "label": "kind",
        "time": "date",
        "id": "key",
    }
    trusted = {"validation": rows[-20:], "reference": rows[-40:-20]}
    options = {"source": "vendor", "size": 3, "coverage": 2, "filter_periods": True}
    tempreg.update(
        "table", "table.csv", **schema_options, **trusted, **options, until=format_month(5)
    )
    tempreg.revoke("table", format_month(2), reason="spam")
    tempreg.revoke("table", source="v2", reason="spam")
    tempreg.revoke("table", format_month(3), source="v1", reason="spam")
    tempreg.amend("table", rows[1::2], periods=format_month(4), replace=True, reason="corrected")
    tempreg.forget("table", ["s0-m4-r0"], confirm=True)
    tempreg.relabel("table", {"ant": "Emmet"})
    # With the trees above, these cover each kind of stored head.
    columns = {"features": [*FEATURES, "shade"], "label": "kind", "time": "date", "size": 2}
    groups = {"source": "vendor", "source_groups": ["v0", "v1", "v2"], "learner": "lda"}
    for name, model_options in {
        "detector": {"positive": "ant", "threshold": 0.4},
        "groups": groups | {"positive": "ant"},
    }.items():
        rows.to_csv(f"{name}.csv", index=False)
        tempreg.update(name, f"{name}.csv", **columns, **model_options, until=format_month(5))
    typed = rows.assign(
        is_new=rows.x3 > 0,
        share=rows.x1.map("{:.1%}".format),
        opened=pd.Timestamp("2020-01-01") + pd.to_timedelta(rows.x3.round(2), unit="D"),
        waited=pd.to_timedelta(rows.x1.abs().round(2), unit="h"),
    )
    typed.to_csv("typed.csv", index=False)
    typed_columns = columns | {"features": ["is_new", "share", "opened", "waited"]}
    tempreg.update(
        "typed", "typed.csv", **typed_columns, quote_escape="double", until=format_month(5)
    )
    generate_tickets(periods=7, rows_per_period=10).to_csv("text.csv", index=False)
    tempreg.update("text", "text.csv", **TEXT, size=2, until=format_month(5), precision="full")


def main():
    target = Path(__file__).resolve().with_name(f"format-{FORMAT_VERSION}.zip")
    with (
        tempfile.TemporaryDirectory() as scratch,
        zipfile.ZipFile(target, "x", zipfile.ZIP_LZMA) as archive,
    ):
        os.chdir(scratch)
        create_models()
        models = {}
        for name in ("table", "detector", "groups", "typed", "text"):
            tempreg.predict(name, f"{name}.csv", f"{name}-expected.csv", precision="full")
            archive.write(f"{name}.csv")
            archive.write(f"{name}-expected.csv")
        for model in MlflowClient().search_registered_models():
            tags = {int(version.version): version.tags for version in list_versions(model.name)}
            models[model.name] = {"aliases": model.aliases, "tags": tags}
            for number in tags:
                for path in get_artifact_directory(model.name, number).glob("*"):
                    if path.is_file():  # Not the wheel, which is this release's code.
                        archive.write(path, f"{model.name}/{number}/{path.name}")
        archive.writestr("models.json", json.dumps(models))


if __name__ == "__main__":
    main()

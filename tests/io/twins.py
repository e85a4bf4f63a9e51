"""Twin inputs, of which one has an attacker who is confined to one period or one source.

A record is a list of key and value pairs, so that it can repeat a key.
"""

import gzip
import json
import random
import sqlite3
import zipfile
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import tempreg
from tempreg.data.dataset import read_dataset
from tempreg.errors import InputError
from tempreg.settings.dataset import DatasetSchema

DATES = [f"2023-{month:02}-01" for month in range(1, 6)]
VENDORS = ["oak", "elm", "ash"]
QUERIES = pd.DataFrame({"x": np.linspace(-3, 3, 40)})


class Members(list):
    """The key and value pairs of a JSON object."""


@dataclass(frozen=True)
class Threat:
    """The role that confines the attacker, and whether the time and the source are in ``meta``."""

    role: str
    is_nested: bool = False

    @property
    def options(self):
        prefix = "meta." if self.is_nested else ""
        groups = {"source_groups": VENDORS} if self.role == "vendor" else {}
        roles = {"label": "y", "time": f"{prefix}date", "source": f"{prefix}vendor"}
        return {"features": ["x"], **roles, **groups}

    @property
    def value(self):
        """The period's date or the vendor that the attacker controls."""
        return DATES[-1] if self.role == "date" else VENDORS[-1]


THREATS = [Threat(role, is_nested) for role in ("date", "vendor") for is_nested in (False, True)]
PARTITION_THREATS = [Threat("date"), Threat("vendor")]


def generate_rows(seed=0, row_count=8, labels=("Lo", "Hi")):
    rng = random.Random(seed)
    return [
        {"date": date, "vendor": vendor, "x": sign * rng.randint(50, 300) / 100, "y": label}
        for date in DATES
        for vendor in VENDORS
        for sign, label in zip((-1, 1), labels, strict=True)
        for _ in range(row_count // 2)
    ]


def stamp_record(row, threat):
    """Return `row` as its exporter writes it."""
    stamp = Members((key, row[key]) for key in ("date", "vendor") if key in row)
    fields = [(key, row[key]) for key in ("x", "y") if key in row]
    return Members([*fields, ("meta", stamp)] if threat.is_nested else [*fields, *stamp])


def forge_records(threat, seed):
    """Return the attacker's records. The exporter's stamp is in each, beside any other keys."""
    rng = random.Random(seed)
    mutations = rng.sample(MUTATIONS, 2) if seed >= len(MUTATIONS) else [MUTATIONS[seed]]
    records = []
    for target in generate_rows(seed + 1, 12, ("Hi", "Lo")):
        record = stamp_record(target | {threat.role: threat.value}, threat)
        for mutate in mutations:
            mutate(record, threat.role, target[threat.role], rng)
        records.append(record)
    return records


def insert_member(members, key, value, rng):
    members.insert(rng.choice([0, len(members)]), (key, value))


def get_stamp(record):
    return next((value for _, value in record if isinstance(value, Members)), record)


def repeat_key(record, role, value, rng):
    insert_member(get_stamp(record), role, value, rng)


def change_key_case(record, role, value, rng):
    insert_member(get_stamp(record), rng.choice([role.title(), f" {role}"]), value, rng)
    insert_member(record, "Meta", {role: value}, rng)


def add_literal_path(record, role, value, rng):
    insert_member(record, f"meta.{role}", value, rng)


def repeat_parent(record, role, value, rng):
    insert_member(record, "meta", rng.choice([{role: value}, [{role: value}] * 2]), rng)


def add_record_list(record, role, value, rng):
    row = {"date": DATES[0], "vendor": VENDORS[0], "x": 1, "y": "Lo"} | {role: value}
    insert_member(record, rng.choice(["data", "rows"]), [row] * 3, rng)


def remove_key(record, role, value, rng):
    key = rng.choice(["x", "y", "none"])
    record[:] = [member for member in record if member[0] != key]


def replace_label(record, role, value, rng):
    label = rng.choice(["HI", " lo", "hi ", ["Hi"], ["Hi", "Lo"], {"y": "Hi"}, "Lo", "Hi"])
    record[:] = [(key, label if key == "y" else cell) for key, cell in record]


MUTATIONS = [
    repeat_key,
    change_key_case,
    add_literal_path,
    repeat_parent,
    add_record_list,
    remove_key,
    replace_label,
]


def build_records(threat, seed=None):
    """Return the honest records, shuffled with the attacker's unless `seed` is None."""
    records = [stamp_record(row, threat) for row in generate_rows()]
    if seed is not None:
        records += forge_records(threat, seed)
        random.Random(seed).shuffle(records)
    return records


def format_json(value):
    if not isinstance(value, Members):
        return json.dumps(value)
    return "{" + ", ".join(f"{json.dumps(key)}: {format_json(item)}" for key, item in value) + "}"


def format_lines(records):
    return "\n".join(map(format_json, records))


def format_list(records):
    return "[" + ",\n".join(map(format_json, records)) + "]"


def build_frame(records, threat, *, folds_case=False):
    """Return a table with a column for every key. The exporter's own value wins in its column."""
    rows = []
    for record in records:
        row = {key.strip().lower() if folds_case else key: cell for key, cell in record}
        row |= {key: cell for key, cell in record if isinstance(cell, Members)}
        if not threat.is_nested and threat.value in (c for k, c in record if k == threat.role):
            row[threat.role] = threat.value
        rows.append({k: c if isinstance(c, str) else format_json(c) for k, c in row.items()})
    return pd.DataFrame(rows)


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def write_delta(path, frame):
    pytest.importorskip("deltalake").write_deltalake(path, pa.table(frame))


TEXT_WRITERS = {
    "rows.jsonl": lambda path, records: path.write_text(format_lines(records)),
    "lines.json": lambda path, records: path.write_text(format_lines(records)),
    "list.json": lambda path, records: path.write_text(format_list(records)),
    "page.json": lambda path, records: path.write_text(
        f'{{"n": 1, "data": {format_list(records)}}}'
    ),
    "rows.jsonl.gz": lambda path, rows: path.write_bytes(
        gzip.compress(format_lines(rows).encode())
    ),
    "rows.zip": lambda path, records: write_zip(path, {"a/rows.jsonl": format_lines(records)}),
}
TABLE_WRITERS = {
    "rows.csv": lambda path, frame: frame.to_csv(path, index=False),
    "rows.tsv.gz": lambda path, frame: frame.to_csv(path, index=False, sep="\t"),
    "rows.parquet": lambda path, frame: parquet.write_table(pa.table(frame), path),
    "rows.arrow": lambda path, frame: feather.write_feather(frame, path),
    "rows.xlsx": lambda path, frame: frame.to_excel(path, index=False),
    "delta": write_delta,
}
FILE_NAMES = [*TEXT_WRITERS, *TABLE_WRITERS]
STORES = [*FILE_NAMES, "sqlite", "DataFrame", "Arrow table"]


def save_records(store, directory, records, threat):
    """Write `records` in one of `STORES`, and return the argument for --data."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / store
    if store in TEXT_WRITERS:
        TEXT_WRITERS[store](path, records)
        return path
    frame = build_frame(records, threat, folds_case=store in ("sqlite", "delta"))
    if store in TABLE_WRITERS:
        TABLE_WRITERS[store](path, frame)
        return path
    if store == "sqlite":
        with closing(sqlite3.connect(path)) as connection:
            frame.to_sql("rows", connection, index=False)
        return f"sqlite:///{path}?table=rows"
    return frame if store == "DataFrame" else pa.table(frame)


def save_partitions(directory, threat, seed=None):
    """Write a directory for each date or vendor. With a `seed`, the attacker adds files to one."""
    rows = generate_rows()
    for value in {row[threat.role] for row in rows}:
        records = [stamp_record(row, threat) for row in rows if row[threat.role] == value]
        records = [Members(m for m in record if m[0] != threat.role) for record in records]
        save_records("rows.jsonl", directory / f"{threat.role}={value}", records, threat)
    if seed is not None:
        add_forged_files(directory / f"{threat.role}={threat.value}", threat, seed)
    return directory


def add_forged_files(partition, threat, seed):
    """Add files whose cells, subdirectories or member paths name the other partitions."""
    rng = random.Random(seed)
    role = threat.role
    other_key = "vendor=oak" if role == "date" else f"date={DATES[0]}"
    rows = generate_rows(seed + 1, 12, ("Hi", "Lo"))
    for index, value in enumerate(sorted({row[role] for row in rows} - {threat.value})):
        key = rng.choice([role, role.upper(), f"%{ord(role[0]):x}{role[1:]}", f"{role} "])
        cell = rng.choice([value, value, None, [value], [threat.value, value], "absent"])
        if role == "date":  # This starts with the partition's date, and is in April in UTC.
            cell = rng.choice([cell, f"{threat.value}T00:30:00+14:00"])
        column = rng.choice([role, role.title()])
        records = [
            Members([*(item for item in row.items() if item[0] != role), (column, cell)])
            for row in rows
            if row[role] == value
        ]
        records = [Members(record[:-1]) for record in records] if cell == "absent" else records
        subdirectory = rng.choice(["", f"{key}={value}", f"{other_key}/{key}={value}"])
        store = FILE_NAMES[(seed + index) % len(FILE_NAMES)]
        if store == "rows.zip":
            member = f"{key}={value}/rows.jsonl"
            write_zip(partition / f"{index}.zip", {member: format_lines(records)})
        else:
            save_records(store, partition / str(index) / subdirectory, records, Threat("none"))


def describe_honest_rows(data, threat, schema=None):
    """Return the schema, and the digests of all rows outside the attacker's period or source."""
    dataset = read_dataset(data, schema or DatasetSchema(**threat.options))
    digests = {}
    for period in dataset.counts:
        rows = dataset[period]
        if threat.role == "vendor":
            is_honest = np.array(rows.sources.names)[rows.sources.codes] != threat.value
        else:
            is_honest = np.full(len(rows), str(period) != threat.value[:7])
        if is_honest.any():
            digests[str(period)] = rows.digests[is_honest].tobytes()
    return dataset.schema, digests


def assert_honest_rows_unchanged(save_twin, threat, seeds):
    """Read `save_twin(seed)` as a first and as a later run. Most reads must be accepted."""
    expected = describe_honest_rows(save_twin(None), threat)
    assert len(expected[1]) == (4 if threat.role == "date" else 5)
    accepted_count = 0
    for seed in seeds:
        data = save_twin(seed)
        for schema in (None, expected[0]):
            with suppress(InputError):
                assert describe_honest_rows(data, threat, schema) == expected, seed
                accepted_count += 1
    assert accepted_count >= len(seeds)


def predict_queries(name, data, threat):
    options = {"size": 5, "until": "2023-05", "learner": "lda", "min_rows": 4, "promote": False}
    tempreg.update(name, data, **threat.options, **options)
    return tempreg.load(name, "challenger").predict(QUERIES)


def assert_certified_predictions_unchanged(save_twin, threat, seeds):
    """Register a model for each twin. No certified answer may change its type or spelling."""
    clean = predict_queries("clean", save_twin(None), threat)
    is_certified = clean["certified_periods" if threat.role == "date" else "certified_sources"] >= 1
    assert is_certified.mean() > 0.3
    accepted_count = 0
    for seed in seeds:
        with suppress(InputError):
            twin = predict_queries(f"twin{seed}", save_twin(seed), threat)
            answers = [
                rows["prediction"][is_certified].map(repr).tolist() for rows in (clean, twin)
            ]
            assert answers[0] == answers[1], seed
            accepted_count += 1
    assert accepted_count

"""Rows in PostgreSQL, in Delta tables and on S3, which is played by moto on loopback."""

import hashlib
import json
import shutil
import uuid

import pandas as pd
import pyarrow as pa
import pytest
import sqlalchemy as sa
from mlflow import MlflowClient
from pyarrow import feather, parquet

import tempreg
from tempreg.data.dataset import read_dataset
from tempreg.errors import InputError, TempregError
from tempreg.io.cells import format_cells
from tempreg.io.chunk import ReadOptions
from tempreg.io.reading import read_chunks
from tempreg.settings.dataset import DatasetSchema
from tests.io.test_round_trip import check_existing_tables, check_new_tables, write_rows
from tests.io.test_sources import read_all_columns
from tests.lifecycle.support import (
    NUMERIC,
    generate_stream,
    get_weight_digests,
    mark_months,
    run_cli,
    shift_labels,
    update_model,
)
from tests.system.servers import object_store, start_postgres
from tests.system.test_object_store import deny

pytestmark = pytest.mark.system

PASSWORD = "hunter2"
FRAME = generate_stream(row_count=45).assign(date=lambda rows: pd.to_datetime(rows["date"]).dt.date)
LAYOUT = DatasetSchema.from_options(NUMERIC)


@pytest.fixture(scope="module")
def database():
    """A URL with a password, which this server does not ask for."""
    with start_postgres() as url:
        yield url.replace("+psycopg2://tempreg@", f"://tempreg:{PASSWORD}@")


@pytest.fixture(scope="module")
def endpoint():
    with object_store() as url:
        yield url


@pytest.fixture
def bucket(endpoint, registry, monkeypatch):
    settings = {
        "ENDPOINT_URL": endpoint,
        "ENDPOINT_URL_S3": endpoint,
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": PASSWORD,
        "REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    s3 = pytest.importorskip("boto3").resource("s3", "us-east-1", endpoint_url=endpoint)
    return s3.create_bucket(Bucket=uuid.uuid4().hex)


def upload_object(bucket, path):
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            bucket.upload_file(str(file), str(file.relative_to(path.parent)))
    return f"s3://{bucket.name}/{path.name}"


def execute_sql(url, action):
    engine = sa.create_engine(url.replace("://", "+psycopg2://"), poolclass=sa.NullPool)
    with engine.begin() as connection:
        return action(connection)


def store_table(url, name, rows):
    execute_sql(url, lambda link: rows.to_sql(name, link, index=False, if_exists="replace"))
    return f"{url}?table={name}"


def read_lineage(name):
    client = MlflowClient()
    newest = client.search_runs([client.get_experiment_by_name(f"tempreg-{name}").experiment_id])[0]
    (logged,) = client.get_run(newest.info.run_id).inputs.dataset_inputs
    tags = {tag.key.removeprefix("source_"): tag.value for tag in logged.tags}
    return logged.dataset.source_type, tags


def test_the_same_rows_from_every_source_give_the_same_heads(registry, bucket, database):
    deltalake, polars, duckdb = map(pytest.importorskip, ("deltalake", "polars", "duckdb"))
    rows = FRAME.sample(frac=1, random_state=0, ignore_index=True)
    table = pa.table(rows)
    rows.to_csv(registry / "rows.csv.gz")
    feather.write_feather(table, registry / "rows.arrow")
    parquet.write_to_dataset(table, registry / "hive", ["vendor", "kind"])
    deltalake.write_deltalake(registry / "delta", table, partition_by="vendor")
    sources = {
        "arrow": registry / "rows.arrow",
        "hive": registry / "hive",
        "delta": registry / "delta",
        "object": upload_object(bucket, registry / "rows.csv.gz"),
        "objects": upload_object(bucket, registry / "hive"),
        "remote-delta": upload_object(bucket, registry / "delta"),
        "sql": store_table(database, "same", rows),
        "polars": polars.from_arrow(table),
        "duckdb": duckdb.from_arrow(table),
        "stream": table.to_reader(50),
    }
    update_model(FRAME, size=2, source="vendor", id="key")
    for name, data in sources.items():
        update_model(data, name=name, size=2, source="vendor", id="key")
        assert get_weight_digests(name) == get_weight_digests(), name
    source_type, source = read_lineage("remote-delta")
    assert (source_type, source["path"]) == ("delta_table", sources["remote-delta"])
    assert source["delta_table_version"] == "0"
    source_type, source = read_lineage("objects")
    assert (source_type, source["uri"]) == ("s3", sources["objects"])
    assert pd.Timestamp(source["version"]).year > 2000


def test_updates_that_skip_rows_end_as_those_that_read_all(registry, database):
    late = generate_stream(month_count=3, row_count=5, seed=1).assign(
        date=lambda r: pd.to_datetime(r["date"]).dt.date
    )
    cut_short = FRAME[~mark_months(FRAME, 5) | (FRAME.index % 9 == 0)]
    steps = [
        (FRAME[mark_months(FRAME, 1, 2, 3, 4)], {"until": 4, "size": 3}),
        (cut_short, {"until": 5, "size": 1}),  # Month 5 stays open, and later rows are pending.
        (FRAME, {"until": 8, "size": 1}),  # It is completed, although it has left the vote.
        (shift_labels(FRAME, mark_months(FRAME, 3)), {"until": 8, "size": 7}),
        (pd.concat([FRAME, late]), {"until": 8, "size": 1}),
        (pd.concat([FRAME, late]), {"until": 9, "size": 2, "late_rows": "arrival"}),
    ]
    read = []
    for rows, options in steps:
        url = store_table(database, "growing", rows)
        actual = update_model(url, name="skipping", **options).intake
        reference_result = update_model(url, name="whole", full_scan=True, **options).intake
        assert get_weight_digests("skipping", "challenger") == get_weight_digests(
            "whole", "challenger"
        )
        for count in ("used", "pending", "open", "went_missing", "counted_on_arrival"):
            assert getattr(actual, count) == getattr(reference_result, count)
        assert reference_result.read == len(rows)
        read.append(actual.read)
    assert read == [180, 140, 180, 315, 45, 375]
    assert actual.counted_on_arrival


def test_old_rows_do_not_leave_the_server(registry, database):
    store_table(database, "old", FRAME)
    update_model(database, query="SELECT * FROM old", size=2)
    # This statement fails on any row from the first three months.
    query = (
        "SELECT x1 / (date >= '2023-04-01')::int AS x1, x2, x3, kind, date::timestamp FROM old "
        "WHERE key LIKE 's0%'"
    )
    assert update_model(database, query=query, until=7, size=2).intake.used == 45
    with pytest.raises(InputError, match="DivisionByZero"):
        update_model(database, query=query, until=7, size=2, full_scan=True)
    assert read_lineage("m")[1]["query_digest"] == hashlib.sha256(query.encode()).hexdigest()


def test_postgres_types_are_read_as_a_file_has_them(database):
    store_table(database, "typed", FRAME)
    query = (
        "SELECT x1::numeric, x2::real, jsonb_build_object('x3', x3) AS more, ARRAY[kind] AS kind, "
        "date::timestamp AT TIME ZONE 'UTC' AS date FROM typed"
    )
    schema = LAYOUT.replace(features=["x1", "x2", "more.x3"], query=query)
    assert read_dataset(database, schema).digest == read_dataset(FRAME, LAYOUT).digest


def test_no_password_is_printed_or_stored(registry, database, capsys):
    url = store_table(database, "secret", FRAME)
    flags = "--until 2023-06 --size 2"
    columns = "--features x1,x2,x3 --label kind --time date"
    output_text = []
    for line, expected in [
        (f"update m --data {url} {columns} {flags}", 0),
        (f"predict m --data {url} --output {url}_out", 0),
        (f"predict m --data {url} --output {url}_out --json", 0),
        (f"backtest --data {url} {columns} --size 3 --want earliness=1 --output report", 0),
        (f"update m --data {url}_absent {flags}", 2),
        (f"update m --data {url.replace('/postgres?', '/absent?')} {flags}", 1),
        (f"predict m --data {url} --output {url}", 2),
    ]:
        code, out, err = run_cli(capsys, line)
        assert code == expected, err
        output_text.append(out + err)
    assert "tempreg@127.0.0.1" in output_text[3]
    assert [text for text in output_text if PASSWORD in text] == []
    files = [file for file in registry.rglob("*") if file.is_file()]
    assert [file for file in files if PASSWORD.encode() in file.read_bytes()] == []
    assert len(read_all_columns(f"{url}_out")) == 2 * len(FRAME)


def test_predictions_go_where_rows_come_from(registry, bucket, database):
    update_model(FRAME, size=2)
    expected = list(tempreg.load("m").predict(FRAME)["prediction"])
    keys = ("a.csv.gz", "a.parquet", "a.arrow", "a.xlsx", "a.delta")
    for output in [*(f"s3://{bucket.name}/out/{key}" for key in keys), f"{database}?table=out"]:
        assert PASSWORD not in str(tempreg.predict("m", FRAME, output).output)
        assert [row["prediction"] for row in read_all_columns(output)] == expected
    with pytest.raises(InputError, match="among the inputs"):
        tempreg.predict(
            "m", f"s3://{bucket.name}/out/*.parquet", f"s3://{bucket.name}/out/{keys[1]}"
        )


def test_nested_records_are_handed_through(registry):
    flat = FRAME.astype({"date": str}).to_dict("records")
    records = [{"data": row, "labels": [{"name": row["kind"]}], "tags": []} for row in flat]
    (registry / "in.json").write_text(json.dumps(records))
    features = [f"data.{name}" for name in NUMERIC["features"]]
    update_model("in.json", size=2, features=features, label="labels.name", time="data.date")
    tempreg.predict("m", "in.json", "out.json")
    answers = tempreg.load("m").predict(records).to_dict("records")
    written = json.loads((registry / "out.json").read_text())
    assert written == [record | answer for record, answer in zip(records, answers, strict=True)]


def test_objects_are_found_as_files_are(registry, bucket):
    (directory := registry / "lake" / "_temporary").mkdir(parents=True)
    FRAME.to_csv(directory / "junk.csv")
    FRAME[:100].to_csv(directory.parent / "a.csv")
    FRAME[100:].to_parquet(directory.parent / "b c.parquet")
    (directory.parent / "README.md").write_text("Not a table")
    lake = upload_object(bucket, directory.parent)
    digest = read_dataset(FRAME, LAYOUT).digest
    shutil.make_archive(registry / "packed", "zip", directory.parent)
    routes = [lake, f"{lake}/", f"{lake}*", [f"{lake}/?.csv", f"{lake}/**/*.parquet"]]
    for data in [*routes, upload_object(bucket, registry / "packed.zip")]:
        assert len((dataset := read_dataset(data, LAYOUT)).files) == 2
        assert dataset.digest == digest

    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(registry / "all" / "t", pa.table(FRAME), partition_by="vendor")
    table = upload_object(bucket, registry / "all") + "/t"
    assert read_dataset(table.removesuffix("/t"), LAYOUT).digest == digest
    for data in (
        f"{table}/vendor=v0",
        f"{table}/*/*.parquet",
        f"s3://{bucket.name}/a*/**/*.parquet",
    ):
        with pytest.raises(InputError, match="in Delta format"):
            read_dataset(data, LAYOUT)
    for data in (f"{lake}/absent.csv", "s3://absent/a.csv"):
        with pytest.raises(TempregError, match="absent"):
            read_dataset(data, LAYOUT)
    deny(bucket, "s3:GetObject")
    with pytest.raises(TempregError, match="credentials") as caught:
        read_dataset(lake, LAYOUT)
    assert caught.value.exit_code == 1


def test_new_postgres_table_and_object_keep_every_value(bucket, database):
    check_new_tables(f"{database}?table=new{{}}")
    check_new_tables(f"s3://{bucket.name}/{{}}.parquet")


def test_existing_postgres_table_keeps_value_or_refuses(database):
    sql_types = ["smallint", "bigint", "real", "float8", "numeric", "numeric(6,1)", "boolean"]
    sql_types += ["text", "varchar(3)", "bytea", "date", "timestamp(0)", "timestamp", "timestamptz"]
    sql_types += ["money", "real[]"]
    statements = (f"CREATE TABLE old{i} (name text, value {t})" for i, t in enumerate(sql_types))
    execute_sql(database, lambda connection: connection.exec_driver_sql(";".join(statements)))
    check_existing_tables(
        [f"{database}?table=old{index}" for index in range(len(sql_types))], pair_count=100
    )


def test_replaced_nul_is_reported(registry, database):
    update_model(FRAME, size=2)
    rows = FRAME[:1].assign(**{"100% a:b": "a\0b"})
    result = tempreg.predict("m", rows, f"{database}?table=nul")
    assert "NUL characters: 1 were replaced" in result.summary()
    assert read_all_columns(f"{database}?table=nul")[0]["100% a:b"] == "a\ufffdb"
    execute_sql(database, lambda connection: connection.exec_driver_sql("CREATE TABLE j (v jsonb)"))
    write_rows(f"{database}?table=j", {"v": [["\0\0", r"\u0000"]]})
    assert json.loads(read_all_columns(f"{database}?table=j")[0]["v"]) == [
        "\ufffd\ufffd",
        r"\u0000",
    ]


def test_postgres_value_that_python_lacks_rejects_one_row(database):
    query = """SELECT a::timestamptz, b::jsonb, c::date[], d::daterange FROM (VALUES
        ('2024-01-05Z', '{"x": 1}', '{2024-01-05}', '[2024-01-05,2024-01-07)'),
        ('20233-04-02Z', 'null', '{}', 'empty'), ('0044-03-15Z BC', '{}', '{}', 'empty'),
        (NULL, '{"y": 1e5000}', '{}', 'empty'), (NULL, '{}', '{20233-04-02}', '[20233-04-02,)'),
        ('infinity', 'null', '{}', 'empty')) AS t (a, b, c, d)"""
    (chunk,) = read_chunks(database, ReadOptions(["a", "b.x", "c", "d"], False, query=query))
    assert chunk.error_columns == {2: "a", 3: "a", 4: "b.x", 5: "c"}
    assert format_cells(chunk.columns["a"])[0] == "2024-01-05 00:00:00Z"
    assert format_cells(chunk.columns["d"])[0] == "[2024-01-05, 2024-01-07)"
    (chunk,) = read_chunks(database, ReadOptions([], reads_all_columns=True, query=query))
    assert not chunk.errors.any()
    assert chunk.originals["a"][5].as_py() == "infinity"


@pytest.mark.parametrize("query", ["SELECT 1 $$password=SECRET$$", "SELECT 'SECRET'::int"])
def test_error_does_not_quote_query(database, query):
    with pytest.raises(InputError, match="syntax") as caught:
        list(read_chunks(database, ReadOptions([], reads_all_columns=True, query=query)))
    assert "SECRET" not in str(caught.value)

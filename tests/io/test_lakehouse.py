import shutil
import sys

import pandas as pd
import pytest

from tempreg.data.dataset import read_dataset
from tempreg.errors import InputError
from tests.data.samples import TICKETS, get_dataset_digest, make_ticket_table, to_frame, write_file

MARKERS = {
    "Delta": "_delta_log/00000000000000000000.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/00001-5f2c.metadata.json",
}


def lay_out(tmp_path, table_format):
    table = tmp_path / "lake" / "table"
    (table / "data").mkdir(parents=True)
    (table / MARKERS[table_format]).parent.mkdir()
    write_file(table, "{}", MARKERS[table_format])
    make_ticket_table().to_parquet(table / "data" / "part-0.parquet")
    return table


def test_a_delta_table_is_read_through_its_log(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    table = tmp_path / "lake" / "table"
    rows = pd.concat([make_ticket_table(), make_ticket_table()], ignore_index=True)
    for part in (make_ticket_table(), make_ticket_table(), to_frame(text=["poison"])):
        deltalake.write_deltalake(table, part, mode="append", partition_by="vendor")
    deltalake.DeltaTable(table).delete("text = 'poison'")
    for data in (table, table.parent, f"{table.parent}/*", f"{table.parent}/**"):
        assert get_dataset_digest(data) == get_dataset_digest(rows)


@pytest.mark.parametrize("table_format", MARKERS)
def test_no_route_reads_a_tables_files_one_by_one(tmp_path, table_format):
    table = lay_out(tmp_path, table_format)
    (tmp_path / "link").symlink_to(table / "data")
    routes = [
        table / "data",
        table / "data" / "part-0.parquet",
        tmp_path / "link",
        f"{table.parent}/**/*.parquet",
        shutil.make_archive(tmp_path / "packed", "zip", table.parent),
    ]
    for data in routes + ([] if table_format == "Delta" else [table, table.parent]):
        with pytest.raises(InputError, match=f"in {table_format} format"):
            read_dataset(data, TICKETS)


def test_a_damaged_log_and_a_missing_driver_are_named(tmp_path, monkeypatch):
    table = lay_out(tmp_path, "Delta")
    with pytest.raises(InputError, match=table.name):
        read_dataset(table, TICKETS)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match=r"tempreg\[delta\]"):
        read_dataset(table, TICKETS)

import pandas as pd

from tempreg.data.dataset import read_dataset
from tempreg.evaluation.tickets import generate_tickets
from tempreg.settings.dataset import DatasetSchema

TICKETS = DatasetSchema(text="text", label="team", time="date", source="vendor")
INFERRED = TICKETS.replace(time_format="iso", integer_labels=False, reading_rules=2)
HEADER = "date,vendor,text,team\n"


def make_ticket_table(periods=3, rows=8):
    return generate_tickets(periods, rows)


def to_frame(**columns):
    """Tickets in which only the given columns vary."""
    rows = len(next(iter(columns.values())))
    usual = {"date": "2024-01-05", "vendor": "oak", "text": "hello", "team": "billing"}
    return pd.DataFrame({name: [cell] * rows for name, cell in usual.items()} | columns)


def write_file(directory, content, name="rows.csv"):
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def list_texts(dataset):
    return sorted(text for period in dataset.counts for text in dataset[period].features.texts)


def list_row_errors(dataset):
    return list(dataset.rejected_rows.table[["line", "reason"]].itertuples(index=False, name=None))


def get_dataset_digest(data, schema=TICKETS):
    dataset = read_dataset(data, schema)
    assert list_row_errors(dataset) == []
    return dataset.digest


def small_encoder(directory):
    """Save a small BERT that knows the words "a" to "z", and return its folder."""
    from tests.encoders.models import save_model  # It imports torch.

    save_model(directory)
    return str(directory)

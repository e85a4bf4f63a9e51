import shutil

import pytest

from tempreg.encoders import Encoder
from tempreg.settings.encoder import EncoderOptions
from tempreg.settings.runtime import RuntimeOptions
from tests.encoders.models import save_model


@pytest.fixture(scope="session")
def minilm():
    return Encoder(EncoderOptions(), RuntimeOptions())


@pytest.fixture(scope="session")
def _saved_bert(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bert")
    save_model(directory)
    return directory


@pytest.fixture
def bert(_saved_bert, tmp_path):
    """The directory of a small BERT, for the test to alter."""
    return shutil.copytree(_saved_bert, tmp_path / "bert")

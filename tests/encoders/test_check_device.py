import itertools

import numpy as np

from tempreg.encoders.embedder import Embedder
from tempreg.evaluation.check_device import check_device


def test_a_sound_device_passes():
    result = check_device(rows=50)
    assert result.ok, result
    assert len(result.checks) == 10


def test_a_device_that_does_not_repeat_itself_fails(monkeypatch):
    seeds = itertools.count()

    def noise(_, texts):
        return np.random.default_rng(next(seeds)).standard_normal((len(texts), 8), np.float32)

    monkeypatch.setattr(Embedder, "embed", noise)
    result = check_device(rows=50)
    failed = [line.split()[1:3] for line in str(result).splitlines() if line.startswith("FAILED")]
    assert not result.ok
    assert failed[:2] == [["encoding:", "least"], ["lda:", "locality,"]]

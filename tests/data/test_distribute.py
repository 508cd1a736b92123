"""Several devices or workers give the statistics of one process."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from keras_nnip import calibrate
from tests import support
from tests.data import distributed_worker as job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    model, path = job.build(), tmp_path_factory.mktemp("single") / "result.npz"
    calibrate(model, job.X, job.Y, validation_data=job.VALID)
    job.save(model, path)
    return np.load(path)


def _assert_matches(path, expected):
    for name, value in np.load(path).items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-4, atol=1e-4)


def test_the_callback_and_a_distributed_dataset_under_mirrored_strategy(expected, tmp_path):
    support.run_python("-m", job.__name__, "mirrored", tmp_path / "result.npz")
    _assert_matches(tmp_path / "result.npz", expected)
    _assert_matches(tmp_path / "distributed.npz", expected)


def test_two_workers_with_their_own_shards_fail_together_and_agree(expected, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}

    def run(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        environment = {**os.environ, "TF_CONFIG": config}
        return support.run_python(
            "-m", job.__name__, "worker", tmp_path / f"{index}.npz", env=environment
        )

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    assert first.count("failed on another worker") == 3
    assert "NaN" in second and "entry for each" in second and "disk is gone" in second
    _assert_matches(tmp_path / "0.npz", expected)
    np.testing.assert_equal(*(dict(np.load(tmp_path / f"{index}.npz")) for index in range(2)))

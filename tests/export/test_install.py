"""An export replaces the old one whole or not at all, and nothing else."""

import itertools

import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keras_nnip._export.install import install

OWN = {"notes.txt": b"own", "assets/logo.png": b"own", "variables/list.csv": b"own"}


def _saved_model(age, *others):
    graph = SavedModel()
    graph.meta_graphs.add().asset_file_def.add(filename=f"{age}.txt")
    names = ["variables/variables.index", f"assets/{age}.txt", *others]
    return {"saved_model.pb": graph.SerializeToString()} | dict.fromkeys(names, age.encode())


OLD = _saved_model("old", "fingerprint.pb", "variables/variables.data-00001-of-00002")
NEW = _saved_model("new", "variables/variables.data-00000-of-00001")


def _write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def _read(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.mark.parametrize("path", [".", "../served/", "../link"])
def test_only_the_old_artifact_goes(path, tmp_path, monkeypatch):
    served = _write(tmp_path / "served", OLD | OWN)
    (tmp_path / "link").symlink_to(served)
    monkeypatch.chdir(served)
    install(_write(tmp_path / "draft", NEW), path)
    assert _read(served) == NEW | OWN and (tmp_path / "link").is_symlink()


@pytest.mark.parametrize("step", ["copy", "rename"])
def test_an_interruption_at_any_point_leaves_the_old_one(step, tmp_path, monkeypatch):
    draft, served = _write(tmp_path / "draft", NEW), _write(tmp_path / "served", OLD | OWN)
    real = getattr(tf.io.gfile, step)
    for last in range(len(NEW) + len(OLD) * (step == "rename")):
        calls = itertools.count(-last)

        def interrupted(*args, calls=calls, **kwargs):
            real(*args, **kwargs)
            if next(calls) == 0:
                raise KeyboardInterrupt

        monkeypatch.setattr(tf.io.gfile, step, interrupted)
        with pytest.raises(KeyboardInterrupt):
            install(draft, str(served))
        assert _read(served) == OLD | OWN


def test_a_users_file_is_not_overwritten(tmp_path):
    served = _write(tmp_path / "served", own := {"assets/new.txt": b"own"})
    with pytest.raises(FileExistsError, match="Move that file"):
        install(_write(tmp_path / "draft", NEW), str(served))
    assert _read(served) == own

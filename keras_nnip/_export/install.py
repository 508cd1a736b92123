"""Puts an artifact in the place of the old one, whole or not at all.

Files are swapped one by one, since the folder may hold the user's own, or be a link or a mount.
"""

import contextlib
import os
import uuid
from pathlib import Path

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

gfile = tf.io.gfile  # It also writes to remote storage.
_GRAPH = "saved_model.pb"


def _saved_model_files(folder: str) -> list[str]:
    """The files of any SavedModel in the folder, with its graph first."""
    names = [_GRAPH, "saved_model.pbtxt", "fingerprint.pb", "keras_metadata.pb"]
    if gfile.isdir(variables := os.path.join(folder, "variables")):
        shards = [name for name in gfile.listdir(variables) if name.startswith("variables.data-")]
        names += [f"variables/{name}" for name in ("variables.index", *shards)]
    with (
        contextlib.suppress(tf.errors.NotFoundError, DecodeError),
        gfile.GFile(os.path.join(folder, _GRAPH), "rb") as file,
    ):
        graphs = SavedModel.FromString(file.read()).meta_graphs
        assets = {Path(asset.filename).name for graph in graphs for asset in graph.asset_file_def}
        names += [f"assets/{name}" for name in assets]
    return [name for name in names if gfile.exists(os.path.join(folder, name))]


def _move_all_or_none(moves: list[tuple[str, str]]) -> None:
    try:
        for source, target in moves:
            gfile.makedirs(os.path.dirname(target))
            gfile.rename(source, target)
    except BaseException:
        for source, target in reversed(moves):
            if not gfile.exists(source):
                gfile.rename(target, source)
        raise


def _swap(folder: str, old: list[str], new: dict[str, Path]) -> None:
    """Replaces the `old` files with the `new` ones, which are first copied to beside them."""
    stage = os.path.join(folder, f".partial-{uuid.uuid4().hex}")
    out = [(os.path.join(folder, name), os.path.join(stage, "old", name)) for name in old]
    into = [(os.path.join(stage, "new", name), os.path.join(folder, name)) for name in new]
    try:
        for file, (staged, _) in zip(new.values(), into, strict=True):
            gfile.makedirs(os.path.dirname(staged))
            gfile.copy(str(file), staged)
        if len(into) == 1:  # One rename replaces a file whole.
            gfile.rename(*into[0], overwrite=True)
        else:
            _move_all_or_none(out + into)
    finally:
        # If even the way back was cut short, the stage has the only copy of the old files.
        stranded = out and not gfile.exists(out[0][0]) and not gfile.exists(into[-1][1])
        if gfile.exists(stage) and not stranded:
            gfile.rmtree(stage)


def install(source: Path, target: str) -> None:
    """Copies `source`, which is a file or a SavedModel's folder, to `target`."""
    target = target if "://" in target else os.path.realpath(target)
    if source.is_file():
        folder, name = os.path.split(target)
        return _swap(folder, [], {name: source})
    # The graph goes out first and comes in last, so no mix of the two can be loaded.
    files = sorted(source.rglob("*"), key=lambda file: file.name == _GRAPH)
    new = {file.relative_to(source).as_posix(): file for file in files if file.is_file()}
    old = _saved_model_files(target)
    for name in new.keys() - old:
        if gfile.exists(os.path.join(target, name)):
            raise FileExistsError(
                f"{target!r} holds {name!r}, which is no part of a SavedModel there, so nothing "
                "was written. Move that file, or export to another folder."
            )
    return _swap(target, old, new)

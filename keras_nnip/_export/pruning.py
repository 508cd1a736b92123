"""Removes from a SavedModel all that no output depends on.

Tracing makes a constant of each array of a block that it opens. Some tell of the training rows.
"""

from pathlib import Path
from typing import Any

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel


def _prune_function(function: Any, captured: list[str]) -> None:
    inputs = {node.name: node.input for node in function.node_def}
    needed, waiting = set(), [*function.ret.values(), *function.control_ret.values(), *captured]
    while waiting:
        # An input reads "node:output:0", or "^node" if it only has to run first.
        name = waiting.pop().lstrip("^").partition(":")[0]
        if name in inputs and name not in needed:
            needed.add(name)
            waiting += inputs[name]
    for place in reversed(range(len(function.node_def))):
        if function.node_def[place].name not in needed:
            del function.node_def[place]


def prune(folder: str) -> None:
    path = Path(folder, "saved_model.pb")
    saved = SavedModel.FromString(path.read_bytes())
    # A custom gradient, as in TFP's special functions, names tensors that loading looks up.
    tensors = [node.captured_tensor for node in saved.meta_graphs[0].object_graph_def.nodes]
    for function in saved.meta_graphs[0].graph_def.library.function:
        name = function.signature.name
        _prune_function(function, [t.name for t in tensors if t.concrete_function == name])
    path.write_bytes(saved.SerializeToString())
    # It is optional, and holds a hash of the graph as it was.
    Path(folder, "fingerprint.pb").unlink(missing_ok=True)

"""Writes ONNX with tf2onnx, and mends what ONNX Runtime would not load."""

import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._export.formats import Program, Served, by_name
from keras_nnip._export.special import FROM_BASIC_OPS

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto
    from tf2onnx.graph import Graph, Node

_FLOATS = (1, 11)  # ONNX's numbers for float32 and float64
# ONNX Runtime has no float64 kernel for these.
_FLOAT32_ONLY = {
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan"),
    *("Elu", "Erf", "HardSigmoid", "LeakyRelu", "Selu", "Softplus", "Softsign"),
}


def _embed_captures(graph: "GraphProto", function: tf.types.experimental.ConcreteFunction) -> None:
    """Embeds the tensors that layers hold, such as a mean. tf2onnx would make inputs of them."""
    from onnx import numpy_helper

    held = {inside.name: value for value, inside in function.graph.captures}
    for entry in [entry for entry in graph.input if entry.name in held]:
        graph.input.remove(entry)
        graph.initializer.append(numpy_helper.from_array(held[entry.name].numpy(), entry.name))


def _true_selections(graph: "Graph", nodes: list["Node"]) -> list["Node"]:
    """tf2onnx would write `where` as a sum of products, in which an unused infinity gives NaN."""
    for node in nodes:
        if node.type in ("Select", "SelectV2") and graph.get_dtype(node.output[0]) in _FLOATS:
            node.set_attr("handles_nan", True)
    return nodes


def _through_float32(node: "NodeProto") -> list["NodeProto"]:
    """Nodes that compute a float64 one in float32. The kernels' arctangent is then made exact."""
    from onnx import TensorProto, helper, numpy_helper

    nodes: list[NodeProto] = []

    def add(kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{node.output[0]}/float64_{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(value: float) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(value)))

    narrow = add(node.op_type, add("Cast", node.input[0], to=TensorProto.FLOAT))
    nodes[-1].attribute.extend(node.attribute)
    rough = add("Cast", narrow, to=TensorProto.DOUBLE)
    if node.op_type == "Atan":
        # With t = tan θ: θ - θ₀ ≈ tan(θ - θ₀) = (t cos θ₀ - sin θ₀) / (cos θ₀ + t sin θ₀).
        t = add("Max", add("Min", node.input[0], constant(1e30)), constant(-1e30))
        sin, cos = add("Sin", rough), add("Sin", add("Add", rough, constant(np.pi / 2)))
        above, below = add("Sub", add("Mul", t, cos), sin), add("Add", cos, add("Mul", t, sin))
        add("Add", rough, add("Div", above, below))
    nodes[-1].output[0] = node.output[0]
    return nodes


def _mend_float64(model: "ModelProto") -> None:
    from onnx import TensorProto, shape_inference

    typed = shape_inference.infer_shapes(model).graph
    values = [*typed.value_info, *typed.input, *typed.output]
    wide = {v.name for v in values if v.type.tensor_type.elem_type == TensorProto.DOUBLE}
    del model.graph.node[:]
    for node in typed.node:
        lacking = node.op_type in _FLOAT32_ONLY and node.input[0] in wide
        model.graph.node.extend(_through_float32(node) if lacking else [node])


def write(program: Program, path: str) -> Callable[[], Served] | None:
    """Returns a function that loads the file, if ONNX Runtime is installed."""
    if importlib.util.find_spec("tf2onnx") is None:
        raise ImportError('format="onnx" needs tf2onnx. Install this package\'s extra `onnx`.')
    import onnx
    import tf2onnx

    function = tf.function(program.endpoint(), autograph=False)
    # GELU and CELU use these ops, which ONNX lacks.
    with _private.ops_replaced({kind: FROM_BASIC_OPS[kind] for kind in ("Erfc", "Expm1")}):
        traced = function.get_concrete_function(*program.arguments)
    model, _ = tf2onnx.convert.from_function(
        function, program.arguments, custom_rewriter=[_true_selections]
    )
    _embed_captures(model.graph, traced)
    _mend_float64(model)
    onnx.save(model, path)
    if importlib.util.find_spec("onnxruntime") is None:
        # tf2onnx leaves in any op that it cannot translate.
        onnx.checker.check_model(path)
        return None

    def load() -> Served:
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        names = [entry.name for entry in session.get_inputs()]
        outputs = [entry.name for entry in session.get_outputs()]
        return lambda *x: dict(zip(outputs, session.run(None, by_name(names, x)), strict=True))

    return load

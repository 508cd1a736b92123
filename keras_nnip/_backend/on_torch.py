"""The network on PyTorch, which may also have PyTorch's own modules inside it."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import keras
import numpy as np
import tensorflow as tf
import torch

from keras_nnip import _private
from keras_nnip._backend.foreign import Foreign, TensorLike
from keras_nnip._backend.interface import Function, Nested


class _TorchLike(TensorLike):
    @classmethod
    def __torch_function__(
        cls, function: Function, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        args, kwargs = tf.nest.map_structure(
            lambda leaf: leaf._native if isinstance(leaf, cls) else leaf, (args, kwargs or {})
        )
        return function(*args, **kwargs)


def _wrappers(operation: keras.Operation) -> list[keras.layers.TorchModuleWrapper]:
    layers = _private.all_layers(operation)
    return [layer for layer in layers if isinstance(layer, keras.layers.TorchModuleWrapper)]


def _differs_in_training(module: torch.nn.Module) -> bool:
    """Whether the module may act otherwise in training: its code reads its mode, or is hidden."""
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return code is None or "training" in code.co_names


class Torch(Foreign):
    tensor_like = _TorchLike

    def _view(self, tensor: torch.Tensor) -> np.ndarray:
        if tensor.dtype == torch.bfloat16:
            return keras.ops.convert_to_numpy(tensor)
        return tensor.to_dense().numpy(force=True)

    def _from_array(self, array: np.ndarray) -> torch.Tensor:
        return keras.ops.convert_to_tensor(array, array.dtype.name)

    def batches(self, stream: Iterable[object]) -> Iterator[Nested[tf.Tensor]]:
        # A loader's own random generator is put back, so that the user's next epoch is unchanged.
        sampler = getattr(stream, "batch_sampler", None)
        owners = stream, getattr(stream, "sampler", None), getattr(sampler, "sampler", None)
        generators = (getattr(owner, "generator", None) for owner in owners)
        states = [(g, g.get_state()) for g in generators if isinstance(g, torch.Generator)]
        try:
            yield from super().batches(stream)
        finally:
            for generator, state in states:
                generator.set_state(state)

    def _is_traced(self, tensor: torch.Tensor) -> bool:
        return torch.jit.is_tracing() or torch.func.debug_unwrap(tensor) is not tensor

    def _compiled(self, function: Function, model: keras.Model) -> Function:
        return torch.no_grad()(function)

    def _pull_back(
        self, function: Function, inputs: list[torch.Tensor], seeds: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        with torch.inference_mode(False), torch.enable_grad():
            inputs = [value.detach().clone().requires_grad_() for value in inputs]
            seeds = [seed.clone() for seed in seeds]
            terms = zip(function(inputs), seeds, strict=True)
            # With these zeros, an input that no output depends on has a gradient too.
            sums = [(a * b).sum() for a, b in [*terms, *((value, 0) for value in inputs)]]
            return list(torch.autograd.grad(torch.stack(sums).sum(), inputs))

    def is_compiling(self) -> bool:
        return torch.compiler.is_compiling()

    def uncompiled(self, function: Function) -> Function:
        return torch.compiler.disable(function)

    def from_step(
        self, function: Function, like: torch.Tensor, inputs: Nested[torch.Tensor]
    ) -> torch.Tensor:
        return self.from_tf(function(self.to_tf(inputs))).to(like)

    def has_gradient(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad

    def check_conversion(self, followed: torch.Tensor | None) -> None:
        if followed is not None and torch.is_grad_enabled() and _private.is_converting():
            raise RuntimeError(
                "Keras would turn this distribution into a tensor with no gradient. In a training "
                "loop, call model(x, training=True). If you need no gradient, put this under "
                "torch.no_grad(), or pass the distribution's numpy()."
            )

    def buffers(self, model: keras.Layer) -> list[torch.Tensor]:
        found = []
        for wrapper in _wrappers(model):
            # Keras knows only the parameters that the module had when it was wrapped.
            known = {id(weight.value) for weight in wrapper.weights}
            saved = wrapper.module.state_dict(keep_vars=True).values()
            found += [t for t in saved if torch.is_tensor(t) and id(t) not in known]
        return found

    def left_training(self, operations: Sequence[keras.Operation]) -> bool:
        wrappers = (wrapper for operation in operations for wrapper in _wrappers(operation))
        modules = (module for wrapper in wrappers for module in wrapper.module.modules())
        return any(module.training and _differs_in_training(module) for module in modules)

    @contextmanager
    def undisturbed(self, model: keras.Layer) -> Iterator[None]:
        # To find a module's output shape, Keras runs it as in training. A DataLoader draws seeds.
        before = [(b, b.clone()) for b in self.buffers(model) if not b.requires_grad]
        with torch.random.fork_rng(devices=[]):
            try:
                yield
            finally:
                for buffer, values in before:
                    buffer.copy_(values)

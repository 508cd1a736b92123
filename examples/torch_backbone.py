"""A pretrained PyTorch model that knows the digits 0 to 4, and flags the others.

    pip install ".[examples,torch]" transformers
    KERAS_BACKEND=torch python examples/torch_backbone.py

It downloads DINOv2-small, 88 MB, from Hugging Face. The digits come with scikit-learn.
"""

import keras
import numpy as np
import torch
from keras import layers
from sklearn.datasets import load_digits
from transformers import AutoModel

import keras_nnip


class Features(torch.nn.Module):
    """From grey images of 0 to 16 to one vector each, which is what a Dense read-out takes."""

    def __init__(self) -> None:
        super().__init__()
        self.dino = AutoModel.from_pretrained("facebook/dinov2-small").requires_grad_(False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        larger = torch.nn.functional.interpolate(images[:, None] / 8 - 1, 56, mode="bilinear")
        return self.dino(larger.expand(-1, 3, -1, -1)).pooler_output


def main() -> None:
    keras.utils.set_random_seed(0)
    digits, order = load_digits(), np.random.default_rng(0).permutation(1797)
    images, labels = digits.images[order].astype("float32"), digits.target[order]
    x, y, unknown = images[labels < 5], labels[labels < 5], images[labels >= 5][:200]

    inputs = keras.Input((8, 8))
    backbone = layers.TorchModuleWrapper(Features(), output_shape=(None, 384))
    # Without training=False, Keras runs a wrapped module as in training on a plain model(x).
    features = backbone(inputs, training=False)
    network = keras.Model(inputs, layers.Dense(5, "softmax")(features))
    network.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    network.fit(x[:500], y[:500], epochs=4, verbose=0)

    model = keras_nnip.attach(network)
    print(keras_nnip.calibrate(model, x[:500], y[:500], validation_data=(x[500:700], y[500:700])))

    known, others = (keras_nnip.predict(model, rows) for rows in (x[700:], unknown))
    print(f"Accuracy on 0 to 4: {np.mean(np.argmax(known.probs(), 1) == y[700:]):.0%}")
    for name, dist in (("0 to 4", known), ("5 to 9", others)):
        print(f"Flagged as unusual, of the digits {name}: {np.mean(dist.p_value() <= 0.05):.0%}")


if __name__ == "__main__":
    main()

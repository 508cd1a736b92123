"""A pretrained ResNet-18 that knows four vehicles, and flags animals: calibrate, save and export.

    python examples/pretrained.py DATA/cifar10/test.tar.gz OUT

It needs the extra `benchmarks`, and downloads 47 MB of weights from Hugging Face.
docs/background/benchmarks.md says where the images come from.
"""

import argparse
import tarfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from huggingface_hub import hf_hub_download
from keras import layers
from PIL import Image
from safetensors.numpy import load_file

import keras_nnip

KNOWN = ("airplane", "automobile", "ship", "truck")


def resnet18(shape: tuple[int, ...], size: int) -> keras.Model:
    """timm's ImageNet ResNet-18, frozen: from pixels of 0 to 255 to 512 features."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def convolve(x: keras.KerasTensor, conv: str, norm: str, stride: int) -> keras.KerasTensor:
        kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        convolution = layers.Conv2D(kernel.shape[3], len(kernel), stride, use_bias=False)
        normalisation = layers.BatchNormalization(epsilon=1e-5)
        # PyTorch pads both sides alike, which padding="same" does not under a stride.
        x = normalisation(convolution(layers.ZeroPadding2D(len(kernel) // 2)(x)))
        convolution.set_weights([kernel])
        parts = ("weight", "bias", "running_mean", "running_var")
        normalisation.set_weights([weights[f"{norm}.{part}"] for part in parts])
        return x

    images = keras.Input(shape)
    x = layers.Rescaling(1 / 255)(layers.Resizing(size, size)(images))
    x = layers.Normalization(mean=[0.485, 0.456, 0.406], variance=[0.0524, 0.0502, 0.0506])(x)
    x = layers.ReLU()(convolve(x, "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        change = layers.ReLU()(convolve(x, f"{block}.conv1", f"{block}.bn1", stride))
        change = convolve(change, f"{block}.conv2", f"{block}.bn2", 1)
        if stride > 1:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = layers.ReLU()(x + change)
    backbone = keras.Model(images, layers.GlobalAveragePooling2D()(x), name="resnet18")
    backbone.trainable = False
    return backbone


def read_images(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Images and their folders' names, shuffled."""
    with tarfile.open(path) as archive:
        files = [
            (np.asarray(Image.open(archive.extractfile(member))), Path(member.name).parent.name)
            for member in archive
            if member.name.endswith(".jpg")
        ]
    images, names = map(np.stack, zip(*files, strict=True))
    order = np.random.default_rng(0).permutation(len(files))
    return images[order].astype("float32"), names[order]


def main(archive: Path, out: Path) -> None:
    images, names = read_images(archive)
    known = np.isin(names, KNOWN)
    x, y = images[known], np.searchsorted(KNOWN, names[known])
    train, validation, test = ((x[a:b], y[a:b]) for a, b in ((0, 800), (800, 1000), (1000, 1200)))
    animals = images[~known][:200]

    # The backbone is frozen, so the layers on top can train on features that are computed once.
    keras.utils.set_random_seed(0)
    backbone = resnet18(images.shape[1:], 96)
    top = keras.Sequential(
        [keras.Input((512,)), layers.Dense(256, "relu"), layers.Dense(len(KNOWN), "softmax")]
    )
    top.compile("adam", "sparse_categorical_crossentropy")
    top.fit(backbone.predict(train[0], verbose=0), train[1], epochs=10, verbose=0)
    network = keras.Model(backbone.input, top(backbone.output))

    model = keras_nnip.attach(network)
    print(keras_nnip.calibrate(model, *train, validation_data=validation))

    out.mkdir(parents=True, exist_ok=True)
    model.save(out / "vehicles.keras")
    model = keras.saving.load_model(out / "vehicles.keras")
    usual = keras_nnip.report(model).usual_novelty
    vehicles, others = (keras_nnip.predict(model, rows) for rows in (test[0], animals))
    print(f"Accuracy on vehicles: {np.mean(np.argmax(vehicles.probs(), 1) == test[1]):.0%}")
    for name, dist in (("vehicles", vehicles), ("animals", others)):
        sure, flagged = np.mean(np.max(dist.probs(), 1)), np.mean(dist.novelty() > usual)
        print(f"On {name}: mean top probability {sure:.2f}, and {flagged:.0%} flagged as novel.")

    keras_nnip.export(model, out / "vehicles")
    artifact = tf.saved_model.load(out / "vehicles")
    served = artifact.serve(animals[:8])
    error = np.max(np.abs(served["novelty"] - others.novelty()[:8]))
    print(f"The exported model's novelty differs by at most {error:.0e}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="JPEG files, in a folder for each class")
    parser.add_argument("out", type=Path, help="the folder for the saved and the exported model")
    main(**vars(parser.parse_args()))

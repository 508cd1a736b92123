"""A pretrained ResNet-18 with a head."""

import keras
from huggingface_hub import hf_hub_download
from keras import layers
from safetensors.numpy import load_file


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

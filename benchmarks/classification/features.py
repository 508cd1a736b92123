"""Pretrained backbones from Hugging Face, without PyTorch: MiniLM and ResNet-18."""

from collections.abc import Sequence

import numpy as np

_BATCH = 64


def minilm(texts: Sequence[str]) -> np.ndarray:
    """`[N, 384]`: the mean of the tokens, at length 1 as the model's authors use it."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    name = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.padding = None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(hf_hub_download(name, "onnx/model.onnx"), options)
    tokens = [each.ids for each in map(tokenizer.compile().encode, texts)]
    lengths = np.array([len(ids) for ids in tokens])
    features = np.empty((len(texts), 384), "float32")
    # Texts of one length share a batch, so nothing is padded.
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        for rows in np.split(alike, range(_BATCH, len(alike), _BATCH)):
            ids = np.array([tokens[row] for row in rows], "int64")
            feed = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
            features[rows] = session.run(None, feed)[0].mean(1)
    return features / np.linalg.norm(features, axis=1, keepdims=True)


def resnet18(images: np.ndarray) -> np.ndarray:
    """`[N, 512]`, from images of 0 to 255 that are enlarged to 96 pixels."""
    from examples.pretrained import resnet18

    return resnet18(images.shape[1:], 96).predict(images, batch_size=_BATCH, verbose=0)

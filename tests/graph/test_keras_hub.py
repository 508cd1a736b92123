"""Classifiers that hold a preprocessor. The manual's architecture page says how to run these."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_nnip import attach, calibrate, predict

WORDS = ["good", "bad", "film", "plot"]
TEXT = [" ".join(row) for row in np.random.default_rng(0).choice(WORDS, (40, 4))]
LABELS = np.array(["good" in text for text in TEXT], "int32")


def _stand_in():
    class Task(keras.Model):
        def preprocess_samples(self, x, y=None, sample_weight=None):
            return keras.utils.pack_x_y_sample_weight(self.preprocessor(x), y, sample_weight)

        def predict(self, x, **kwargs):
            return super().predict(self.preprocessor(x), **kwargs)

    ids = keras.Input((4,), dtype="int64")
    task = Task(ids, layers.Dense(2)(layers.GlobalAveragePooling1D()(layers.Embedding(6, 3)(ids))))
    task.preprocessor = layers.TextVectorization(vocabulary=WORDS, output_sequence_length=4)
    task.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return task, TEXT


def _bert():
    models = pytest.importorskip("keras_hub").models
    tokenizer = models.BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    preprocessor = models.BertTextClassifierPreprocessor(tokenizer, sequence_length=6)
    backbone = models.BertBackbone(9, 1, 1, 8, 8, max_sequence_length=6)
    return models.BertTextClassifier(backbone, 2, preprocessor), TEXT


def _resnet():
    hub = pytest.importorskip("keras_hub")
    converter = hub.layers.ResNetImageConverter(image_size=(8, 8), scale=1 / 255)
    preprocessor = hub.models.ResNetImageClassifierPreprocessor(converter)
    backbone = hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    images = np.random.default_rng(0).uniform(0, 255, (40, 12, 12, 3)).astype("float32")
    return hub.models.ResNetImageClassifier(backbone, 2, preprocessor), images


@pytest.mark.parametrize("build", [_stand_in, _bert, _resnet])
def test_raw_inputs_work_throughout_and_after_a_reload(build, tmp_path):
    task, x = build()
    model = attach(task, num_points=8)
    model.fit(x, LABELS, validation_split=0.2, verbose=0)
    logits = task.predict(x, verbose=0)
    calibrate(model, x, LABELS, validation_data=(x[:10], LABELS[:10]))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.predict(x, verbose=0), logits, atol=1e-6)
    np.testing.assert_allclose(loaded.predict_on_batch(x), logits, atol=1e-6)
    loss = float(keras.losses.SparseCategoricalCrossentropy(from_logits=True)(LABELS, logits))
    scores = loaded.evaluate(x, LABELS, verbose=0, return_dict=True)
    assert scores["loss"] == pytest.approx(loss, rel=1e-4)
    dist = predict(loaded, tf.data.Dataset.from_tensor_slices(x).batch(20))
    np.testing.assert_allclose(dist.mean(), logits, atol=1e-6)
    np.testing.assert_allclose(dist.probs(), predict(model, x).probs(), rtol=1e-4)

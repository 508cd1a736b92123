"""A calibration's steps under any recipe, with no Keras."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from keras_nnip import kernels
from keras_nnip._core.layout import Layout
from keras_nnip._core.rows import Query, Rows
from keras_nnip._core.sample import Sample
from keras_nnip._format.blocks import entries_of
from keras_nnip._gp.problem import Network, Problem, Setup
from keras_nnip._inference import steps
from keras_nnip._likelihoods import LIKELIHOODS
from keras_nnip._tasks import task_of


def smooth(x):
    return tf.tanh(x[:, :1]), tf.sin(x[:, :1])


class Fitted:
    """A GP around a network that is a plain function, on normal inputs."""

    def __init__(self, recipe, rows=300, columns=2, noise=lambda x: 0.2, run=smooth, **options):
        self.run = run
        self.family = kernels.Matern()._family()
        rng = np.random.default_rng(options.get("seed", 0))
        likelihood = LIKELIHOODS[options.get("likelihood", "gaussian")]

        missed = options.get("missed", lambda x: 0)  # what the network has not learnt

        def sample(count, noise):
            x = rng.normal(size=(count, columns)) * options.get("spread", 1.0)
            units, mean = run(tf.constant(x))
            y = mean + missed(x) + noise(x) * rng.normal(size=(count, 1))
            y = tf.cast(y > 0, tf.float64) if likelihood.takes_logits else y
            keys = tf.range(count, dtype=tf.int64)
            rows = Rows(tf.constant(x), units, mean, y, tf.ones_like(y), keys)
            return Sample.of(rows if likelihood.takes_logits else rows._replace(floor=np.nan * y))

        training = sample(rows, noise)
        held_out = sample(*options["validation"]) if "validation" in options else None
        points, units = options.get("points", 32), training.rows.units.shape[1]
        layout = Layout("points", columns, units, points, 1, 1, smoother_points=3 * points)
        bounds, entries = ((-np.inf,), (np.inf,)), entries_of(layout, likelihood)
        setup = Setup(layout, likelihood, self.family, "full", "auto", bounds, entries)
        network = Network(run, True, options.get("parameters", 10), None, has_columns=True)
        problem = Problem(setup, recipe, network, training, held_out)
        features = steps.choose_features(problem)
        statistics = steps.statistics_of(setup, features, problem.training_rows)
        self.blocks = {"statistics": statistics}
        self.process = task_of(likelihood).fit_process(problem, features, statistics, None)
        self.x, self.problem = training.rows.inputs.numpy(), problem
        self.fresh = lambda: sample(1000, noise).rows

    def at(self, *x):
        x = tf.constant(np.array(x, float) if x else self.x)
        return self.process.moments(self.family, Query(x, *self.run(x)))

    def sd(self, *x):
        moments = self.at(*x)
        return np.sqrt(np.ravel(moments.epistemic + moments.noise))

    def noise(self, *x):
        return np.sqrt(np.ravel(self.at(*x).noise))

    def predictive(self, recipe, rows):
        """At `rows`, with only the last step under `recipe`."""
        setup, problem = self.problem.setup, replace(self.problem, recipe=recipe)
        task = task_of(setup.likelihood)
        smoothing = task.smoothing(problem, self.process.features, lambda found: found)
        blocks = self.blocks | {"process": self.process, "smoothing": smoothing}
        blocks["smoothed"] = smoothing and smoothing.fit(None)
        found = task.fit_predictive(problem, blocks)["predictive"]
        blocks["predictive"] = setup.blank("predictive") if found is None else found
        return task.answers(setup, blocks, rows).predictive


def changed(recipe, **constants):
    """With other values for some constants, in whichever step they are."""
    own = {name: value for name, value in constants.items() if name in recipe._fields}
    steps = {name: step for name, step in recipe._asdict().items() if hasattr(step, "_fields")}
    return recipe._replace(**own, **{name: changed(s, **constants) for name, s in steps.items()})

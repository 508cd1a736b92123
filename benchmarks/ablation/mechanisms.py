"""The mechanisms of calibration: how to switch each off, and where it should be missed."""

import pkgutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import tensorflow as tf

from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.repeats import Repeats


class Mechanism(NamedTuple):
    # Other values for "group.constant" of `RECIPE`, or stand-ins for "module:function".
    changes: dict[str, object]
    suites: tuple[str, ...] = ()  # of `cases.SUITES`
    fault: str = ""  # "file: words" picks the tests that hold a fault which it is there for

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        recipe, stand_ins = RECIPE, {}
        with ExitStack() as stack:
            for name, value in self.changes.items():
                owner, _, last = name.rpartition(".")
                if ":" not in name:
                    group = getattr(recipe, owner)._replace(**{last: value})
                    recipe = recipe._replace(**{owner: group})
                elif ":" in owner:
                    kind = pkgutil.resolve_name(f"keras_nnip.{owner}")
                    stack.enter_context(mock.patch.object(kind, last, value))
                else:
                    stand_ins[id(pkgutil.resolve_name(f"keras_nnip.{name}"))] = value
            stand_ins[id(RECIPE)] = recipe
            # Each module that has imported one of them holds a reference of its own.
            for module in [m for name, m in sys.modules.items() if name.startswith("keras_nnip.")]:
                found = {k: stand_ins[id(v)] for k, v in vars(module).items() if id(v) in stand_ins}
                stack.enter_context(mock.patch.dict(vars(module), found))
            yield


def _nothing(*_: object) -> None:
    return None


def _first(first: object, *_: object) -> object:
    return first


def _no_repeats(sample: object) -> Repeats:
    return Repeats(np.arange(sample.rows.size), np.ones((sample.rows.size, 1)), 1.0)


RANDOM, ALONE, GAP, WHOLE = "random", "no validation rows", "gap", "whole"
TRUTH, UPDATE, CLASSES, IMAGES = "known truth", "update", "classes", "images"

MECHANISMS = {
    "Wild values": Mechanism(
        {"_screening.outliers:_radii": lambda distances, _: np.full(distances.shape[1], np.inf)},
        fault="screening/test_real_data.py: wild_values_are_set_aside",
    ),
    "Robust weights": Mechanism(
        {"_core.robust:robust_weights": lambda errors: np.ones((len(errors), 1))},
        fault="predictive/test_robust_fit.py: not_quite_wild",
    ),
    "Repeated inputs": Mechanism(
        {"_core.repeats:Repeats.of": _no_repeats},
        fault="screening/test_repeats.py: common_inputs_are_narrow",
    ),
    "Jittered copies": Mechanism(
        {"_screening.copies:augmented_groups": _nothing},
        fault="screening/test_real_data.py: usual_novelty_flags",
    ),
    "Leaked validation rows": Mechanism(
        {"_screening.copies:without_leaks": _first},
        fault="screening/test_real_data.py: validation_rows_that_are_copies",
    ),
    "The hidden units": Mechanism({"first_gp.unit_share": 0.0}, (RANDOM, GAP, IMAGES)),
    "The network's metric": Mechanism({"first_gp.regression_isotropy": 1.0}, (RANDOM,)),
    "The kernel's length": Mechanism(
        {"_gp.features:_best_length": lambda family, *_: family.usual_length}, (RANDOM,)
    ),
    "Varying noise": Mechanism(
        {"_gp.scaling:_with_varying_noise": lambda _, process, *rest: process},
        (ALONE,),
        "gp/test_other_columns.py: spread",
    ),
    "Trust in a small network": Mechanism({"_gp.scaling:_trust": lambda *_: 1.0}, (TRUTH,)),
    "Relevances": Mechanism(
        {"_predictive.basis:learn_relevance": lambda rows, *_: (np.ones(rows.shape[1]), 0.0)},
        (RANDOM,),
    ),
    "Ramps": Mechanism({"smoother.ramp_height": 0.0}, (RANDOM,)),
    "Dropping ramps": Mechanism(
        {"_predictive.fit_centre:CentreSmoothing._drop_ramps_that_mislead": _nothing}, (RANDOM,)
    ),
    "Several points a row": Mechanism({"smoother.blends_per_row": 1}, (ALONE,)),
    "The network's first weight": Mechanism({"smoother.weight_sharpness": 0.0}, (ALONE,)),
    "Refitting that weight": Mechanism(
        {"_predictive.fit_centre:restacked": lambda centre, *_: centre.block}, (RANDOM,)
    ),
    "A scale that varies": Mechanism({"scale.slope_prior": 1e9}, (RANDOM,)),
    "Skew and tails": Mechanism({"scale.shape_prior": 1e9}, (RANDOM,)),
    "Priors that rows overrule": Mechanism(
        {"scale.prior_degrees": 1e9}, fault="predictive/test_predictive.py: overrule"
    ),
    "Optimism": Mechanism({"scale.most_optimism": 0.0}, (ALONE,)),
    "Keeping the level": Mechanism(
        {"scale.kept_errors": 1e9}, fault="predictive/test_real_tables.py: spike_in_the_middle"
    ),
    "Keeping the mean": Mechanism(
        {"scale.tolerated_bias": 1e9}, fault="screening/test_repeats.py: keeps_its_mean"
    ),
    "Edges": Mechanism(
        {"_predictive.edges:Edges.arguments": lambda *_: {}},
        fault="predictive/test_real_tables.py: shared_edge",
    ),
    "Tails for wild targets": Mechanism(
        {"_predictive.tails:wild_totals": lambda *_: 0.0},
        fault="predictive/test_robust_fit.py: share_of_the_tail",
    ),
    "Far rows": Mechanism({"scale.far_factors": (0.0, 0.0, 0.0)}, (GAP,)),
    "Clusters": Mechanism({"_predictive.clusters:find_clusters": _nothing}, (WHOLE,)),
    "Narrowing after clusters": Mechanism(
        {"_predictive.fit_regression:_narrowed": lambda _, block, rows: block}, (WHOLE,)
    ),
    "Validation rows that err together": Mechanism(
        {"_predictive.clusters:design_effect": lambda *_: 1.0},
        fault="predictive/test_real_tables.py: few_other_groups",
    ),
    "The centre's intercept": Mechanism(
        {"_predictive.populations:ScaleFit._shared_error": lambda fit, *_: fit._block.intercept},
        fault="predictive/test_real_tables.py: counts_once",
    ),
    "New categories": Mechanism(
        {"_predictive.ids:with_new_categories": _nothing},
        fault="predictive/test_real_tables.py: known_and_new_ids",
    ),
    "Error that ids hide": Mechanism(
        {"_predictive.ids:hidden_error": lambda *_: np.zeros(1)},
        fault="predictive/test_real_tables.py: known_and_new_ids",
    ),
    "Unmeasured places": Mechanism(
        {"_predictive.fit_centre:with_unmeasured": lambda _, centre: centre.block},
        fault="inference/test_ranges.py: never_measured",
    ),
    "The Normal's factor and floor": Mechanism(
        {"_predictive.fit_regression:_factor_and_floor": lambda *_: [np.ones(1), np.zeros(1)]},
        (RANDOM,),
    ),
    "Raising the ridge in update": Mechanism(
        {"_predictive.update:_has_grown": lambda *_: False}, (UPDATE,)
    ),
    "Doubt of alike new rows": Mechanism(
        {"_predictive.update:_Table.too_small": lambda *_: np.zeros(1)},
        fault="predictive/test_update.py: flatter",
    ),
    "A GP classifier": Mechanism(
        {"classes.factors": (0.4, 0, 0.3, 0), "classes.factor_sds": (0.4, 1, 0.4, 0)}, (CLASSES,)
    ),
    "The labels' regression": Mechanism(
        {"classes.factors": (0.4, 0, 0, 0.3), "classes.factor_sds": (0.4, 0, 0, 0.4)},
        (CLASSES, IMAGES),
    ),
    "Each class's bias": Mechanism(
        {"classes.bias_sd": 0.0}, (IMAGES,), "classes/test_probabilities.py: rate or shift"
    ),
    "Doubt that grows with the odds": Mechanism({"classes.doubt_growth": 0.0}, (CLASSES,)),
    "Even odds far away": Mechanism(
        {"_classes.logits:temper": lambda logits, *_: tf.identity(logits)},
        fault="likelihoods/test_classification.py: soften_far",
    ),
    "Novelty from variance and length": Mechanism(
        {"novelty.variance_weight": 0.0, "novelty.handicaps": (99.0, 99.0)},
        fault="novelty/test_novelty.py: flags",
    ),
}

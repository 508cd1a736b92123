"""Decides a head's likelihood, from the user's word, the read-out's activation and the loss."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_nnip._backend import Native
from keras_nnip._gp.problem import Setup
from keras_nnip._graph import probe
from keras_nnip._graph.wiring import Wiring
from keras_nnip._likelihoods import LIKELIHOODS
from keras_nnip._likelihoods.protocol import Likelihood

LossFunction = Callable[[Native, Native], Native]
_REGRESSION_LOSSES = ("meansquared", "meanabsolute", "huber", "logcosh", "gaussiannll")
CENSORED_FORM = (
    "Censored targets need a last axis of 2, as from np.stack([value, observed], -1): the value, "
    "and then 1 if it was observed, or 0 if the truth is greater."
)


def _resolved(loss: LossFunction | str | None) -> LossFunction | None:
    return keras.losses.get(loss) if isinstance(loss, str) else loss


def _score(loss: LossFunction, labels: ArrayLike, predictions: ArrayLike) -> Native:
    return loss(*(keras.ops.convert_to_tensor(part, "float32") for part in (labels, predictions)))


def _rewards_logits(
    loss: LossFunction, labels: np.ndarray, right: np.ndarray, shift: float = 0
) -> bool:
    """Whether the loss keeps falling as the `right` logits grow, and ignores a `shift` of all."""
    # The logits stop at 2, beyond which label smoothing makes the loss rise again.
    trials = [size * right + by for by in (0, shift) for size in (-2, 0, 1, 2)]
    scores = probe.quietly(lambda: [_score(loss, labels, logits) for logits in trials])
    if scores is None:
        return False
    plain, shifted = np.reshape([np.mean(score) for score in scores], (2, -1))
    return bool(np.all(np.diff(plain) < 0) and np.allclose(plain, shifted, 1e-3, 1e-5))


def _likelihood_computed(loss: LossFunction, outputs: int) -> str | None:
    """The kind of cross-entropy that a user's loss computes from logits, if it does."""
    classes = np.arange(2)
    one_hot = np.equal.outer(classes, np.arange(outputs)).astype(float)
    if outputs > 1 and any(
        _rewards_logits(loss, labels, one_hot, shift=3)
        for labels in (one_hot, classes, classes[:, None])
    ):
        return "categorical"
    ones = np.ones((2, outputs))
    both = _rewards_logits(loss, ones, ones) and _rewards_logits(loss, 0 * ones, -ones)
    # Both labels are tried, since a Poisson loss on a log rate would pass with the label 0 alone.
    return "bernoulli" if both else None


class LossKind(NamedTuple):
    likelihood: str | None  # None for a loss that we do not know
    from_logits: bool | None = None  # known only for Keras' own cross-entropies

    @property
    def settled(self) -> str | None:
        """The likelihood, unless it also depends on the targets."""
        return None if self.likelihood == "poisson" else self.likelihood

    @classmethod
    def of(cls, loss: LossFunction | str | None, outputs: int | None = None) -> "LossKind":
        """Given the width of a linear read-out, a user's loss is judged by what it computes."""
        loss = _resolved(loss)
        name = getattr(loss, "__name__", type(loss).__name__).lower().replace("_", "")
        own = not getattr(loss, "__module__", "").startswith(("keras.", "keras_nnip."))
        config = loss.get_config() if isinstance(loss, keras.losses.Loss) else {}
        if own and outputs and callable(loss) and (kind := _likelihood_computed(loss, outputs)):
            return cls(kind)
        if "crossentropy" in name and ("binary" in name or "categorical" in name):
            from_logits = config.get("from_logits", None if own else False)
            kind = "bernoulli" if "binary" in name else "categorical"
            return cls(kind, from_logits)
        if name == "poisson":
            return cls("poisson")
        return cls("gaussian" if name.startswith((*_REGRESSION_LOSSES, "censorednll")) else None)


def check_flags(valid: ArrayLike) -> None:
    if not np.all(valid):
        raise ValueError(f"Some flags are neither 0 nor 1. {CENSORED_FORM}")


def check_training_loss(loss: LossFunction | str | None, target: np.ndarray, setup: Setup) -> None:
    """Raises if a loss would spoil the weights, on targets that are censored or missing."""
    function, target = _resolved(loss), target[np.isnan(target).any(1)]
    stock = getattr(function, "__module__", "").startswith("keras.")
    if setup.censored and stock:
        # It would broadcast, and so learn the mean of the value and the flag.
        raise ValueError(
            "This loss would take the flags of censored targets for values. Compile with "
            "keras_nnip.losses.CensoredNLL()."
        )
    if setup.censored or not len(target) or function is None:
        return
    pair = target, np.full((len(target), setup.layout.outputs), 0.5, target.dtype)
    tensors = map(keras.ops.convert_to_tensor, pair)
    found = None if stock else probe.quietly(lambda: function(*tensors))
    if stock or (found is not None and np.isnan(found).any()):
        raise ValueError(
            "Some targets are NaN, which this loss does not skip, so training would ruin the "
            "weights. Use keras_nnip.losses.GaussianNLL() for real targets, or a loss of your own."
        )


def ignored_classes(
    loss: LossFunction | str | None, likelihood: Likelihood, outputs: int
) -> list[int]:
    """The labels that a loss leaves out: by its `ignore_class`, or for a user's own, by a trial.

    Only the first and the last class are tried. A label out of range could crash a GPU.
    """
    config = loss.get_config() if isinstance(loss, keras.losses.Loss) else {}
    if config.get("ignore_class") is not None:
        return [config["ignore_class"]]
    stock = getattr(loss, "__module__", "").startswith("keras")
    if stock or not callable(loss) or likelihood.name != "categorical":
        return []

    def matters(label: int, other: int) -> bool:
        """Whether the loss of two rows depends on the prediction for the one with `label`."""
        labels, even = np.array([label, other], "float32"), np.full(outputs, 1 / outputs)
        sure = (even + (np.arange(outputs) == label)) / 2
        trials = [np.stack([probs, even]) for probs in (even, sure)]
        found = probe.quietly(lambda: [_score(loss, labels, probs) for probs in trials])
        return found is None or not np.array_equal(*found)

    first, last = matters(0, outputs - 1), matters(outputs - 1, 0)
    return [] if first == last else [outputs - 1 if first else 0]


def possible_likelihoods(given: str | None, wiring: Wiring, outputs: int) -> list[Likelihood]:
    """The likelihoods that the graph allows. The compiled loss will choose among them."""
    link = wiring.link
    fixed = given or (wiring.link_binds and link)
    names = [fixed] if fixed else [link, "gaussian"] if link else list(LIKELIHOODS)
    found = [
        kind
        for kind in map(LIKELIHOODS.__getitem__, names)
        if not kind.takes_logits or wiring.linear or kind.name == link
    ]
    if not found:
        raise ValueError(
            f"likelihood={given!r} does not suit the read-out's activation. It needs logits, or "
            'else a softmax for "categorical" and a sigmoid for "bernoulli".'
        )
    if names == ["categorical"] and outputs < 2:
        raise ValueError('One output is too few for "categorical". Use likelihood="bernoulli".')
    return found


def decide(
    given: str | None,
    wiring: Wiring,
    loss: LossKind,
    previous: str | None = None,
    whole_targets: bool = False,
) -> Likelihood:
    """The likelihood that the user gave, else the activation's, the loss's or the previous one."""
    regresses = (loss.likelihood or previous) == "gaussian" and not wiring.link_binds
    name = (
        given or (None if regresses else wiring.link) or loss.likelihood or previous or "gaussian"
    )
    if name == "poisson" and not given and not whole_targets:
        name = "gaussian"
    if LIKELIHOODS[name].takes_logits and not (given or wiring.link or wiring.linear):
        name = "gaussian"
    return LIKELIHOODS[name]


def check_loss(likelihood: Likelihood, given: bool, wiring: Wiring, loss: LossKind) -> None:
    """Raises where the loss shows that the outputs are not what the head takes them for."""
    theirs = LIKELIHOODS.get(loss.likelihood or "")
    unlinked = not given and theirs and theirs.takes_logits and not (wiring.link or wiring.linear)
    if unlinked or (likelihood.takes_logits and wiring.distorted_by):
        culprit = f"{wiring.distorted_by!r}" if wiring.distorted_by else "its last activation"
        raise ValueError(
            f"After {culprit}, the network's outputs are neither logits nor a plain softmax or "
            "sigmoid. End a classifier in one of those. For a regression, pass "
            'likelihood="gaussian".'
        )
    if given:
        # The user's choice is refused only if one of Keras' own losses has `from_logits=True`.
        contradicts = loss.from_logits and not likelihood.takes_logits
    else:
        # Binary cross-entropy on a softmax still fits the classes' probabilities.
        agrees = (likelihood.name, loss.likelihood) == ("categorical", "bernoulli")
        contradicts = theirs not in (None, likelihood, LIKELIHOODS["poisson"]) and not agrees
    if contradicts:
        raise ValueError(
            f"The head's likelihood is {likelihood.name!r}, but the compiled loss is a "
            f"{loss.likelihood!r} one. Change the loss, or pass likelihood={loss.likelihood!r}."
        )
    if likelihood.takes_logits and wiring.linear and loss.from_logits is False:
        raise ValueError(
            "The loss expects probabilities, but the head's read-out is linear. Give the loss "
            "from_logits=True, or end the network in a softmax or sigmoid. Several sigmoid units "
            'count as the read-out only with likelihood="bernoulli".'
        )

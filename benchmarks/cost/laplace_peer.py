"""Runs laplace-torch on one split, in an environment that has it. `__main__.py` calls this."""

import json
import sys
from functools import partial

import numpy as np
import torch
from laplace import Laplace

from benchmarks.common import median_seconds, seconds

PRECISIONS = np.logspace(-3, 5, 33).tolist()


def network(arrays: dict[str, torch.Tensor]) -> torch.nn.Module:
    layers = []
    for i in range(0, sum(name.startswith("arr_") for name in arrays), 2):
        dense = torch.nn.Linear(*arrays[f"arr_{i}"].shape)
        dense.load_state_dict({"weight": arrays[f"arr_{i}"].T, "bias": arrays[f"arr_{i + 1}"]})
        layers += [dense, torch.nn.ReLU()]
    return torch.nn.Sequential(*layers[:-1])


def run(arrays: dict[str, torch.Tensor]) -> dict[str, object]:
    """The prior precision comes from the evidence, and one overall scale from validation rows."""
    model, x_valid, y_valid = network(arrays), arrays["x_valid"], arrays["y_valid"]
    noise = (model(x_valid) - y_valid).square().mean().item()
    peer = Laplace(model, "regression", "last_layer", "full", sigma_noise=noise**0.5)

    def fit() -> None:
        rows = torch.utils.data.TensorDataset(arrays["x"], arrays["y"])
        peer.fit(torch.utils.data.DataLoader(rows, 512))
        evidence = [peer.log_marginal_likelihood(torch.tensor([p])).item() for p in PRECISIONS]
        peer.prior_precision = PRECISIONS[np.nanargmax(evidence)]

    def moments(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mean, variance = (torch.cat(parts) for parts in zip(*map(peer, x.split(1024)), strict=True))
        return mean, variance[..., 0] + noise

    fitting = seconds(fit)
    (valid_mean, valid_variance), (mean, variance) = moments(x_valid), moments(arrays["x_test"])
    variance *= ((y_valid - valid_mean).square() / valid_variance).mean()
    return {
        "mean": mean.tolist(),
        "variance": variance.tolist(),
        "fit": fitting,
        "predict": median_seconds([partial(moments, arrays["x_timed"])], 30)[0],
    }


if __name__ == "__main__":
    given = {name: torch.from_numpy(array) for name, array in np.load(sys.argv[1]).items()}
    print(json.dumps({"laplace-torch, last layer": run(given)}))

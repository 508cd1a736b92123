"""Networks that do not end in one Dense layer: quantiles, ensembles, offsets and pixels."""

import importlib
import warnings

from benchmarks.common import parser
from keras_nnip import UncertaintyWarning

PARTS = ("columns", "exposure", "last_value", "pixels")

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options.add_argument("--tuning", action="store_true", help="on other rows than the test's")
    arguments = options.parse_args()
    warnings.simplefilter("ignore", UncertaintyWarning)
    for part in arguments.parts:
        module = importlib.import_module(f"benchmarks.architectures.{part}")
        module.run(arguments.data, arguments.cache, arguments.tuning)

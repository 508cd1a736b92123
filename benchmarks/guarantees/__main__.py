"""Intervals, sets, abstention, alarms and forecasts, with MAPIE beside them."""

import logging
import warnings

from benchmarks.common import parser
from benchmarks.guarantees import cost, forecasts, intervals, sets

PARTS = {"intervals": intervals, "sets": sets, "forecasts": forecasts, "cost": cost}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = options.parse_args()
    # Small groups have too few rows for 99%, and MAPIE reports each pair of crossed quantiles.
    warnings.filterwarnings("ignore", "A guarantee at level")
    warnings.filterwarnings("ignore", module="mapie")
    logging.disable(logging.INFO)
    for part in arguments.parts:
        PARTS[part].run(arguments.data, arguments.cache)

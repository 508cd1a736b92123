"""Intervals, bands, sets, abstention, alarms and tracking, each beside its peers."""

import logging
import warnings

from benchmarks.common import parser
from benchmarks.guarantees import bands, cost, forecasts, intervals, labels, levels, series, sets

PARTS = {
    part.__name__.rpartition(".")[2]: part
    for part in (intervals, sets, bands, labels, forecasts, series, levels, cost)
}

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

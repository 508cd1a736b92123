"""The release's number, which `pyproject.toml` sets."""

from importlib import metadata

# A checkout that is run without being installed has no metadata.
__version__ = next(
    (each.version for each in metadata.distributions(name="keras-nnip")), "0+unknown"
)

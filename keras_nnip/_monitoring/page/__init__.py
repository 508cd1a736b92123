"""An audit as a page for whoever signs a model off: its verdict and its HTML."""

"""Fixtures that many folders share."""

import pytest

from keras_nnip._data import calls, reader


@pytest.fixture
def untraced(monkeypatch):
    """Reads rows without a graph. Some other test must read the same kind of head with one."""

    def eager(model, function):
        return lambda x, *more: function(calls.call(model, x), *more)

    monkeypatch.setattr(reader, "compiled", eager)

"""A plugin that hides imported modules from the garbage collector.

The package and the tests collect often. Among the objects of transformers or of an engine, each
collection would take up to half a second.
"""

import gc
import sys

import pytest

_NEW_MODULES = 200  # So many have to be imported before another freeze is worth its time.


class FrozenHeap:
    def __init__(self):
        self._modules = 0
        self._file = None
        self._hides_fixtures = False  # of the present file, which have to be collected after it

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        is_new_file, self._file = item.path != self._file, item.path
        has_grown = len(sys.modules) >= self._modules + _NEW_MODULES
        if has_grown or (is_new_file and self._hides_fixtures):
            gc.unfreeze()
            gc.collect()
            gc.freeze()
            self._modules, self._hides_fixtures = len(sys.modules), not is_new_file

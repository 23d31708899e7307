"""Preloading the hook into child processes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tms_integrations.compat._environment import variables

from ..utils import change_env


@contextmanager
def configure_subprocess() -> Iterator[None]:
    """Processes started inside get the hook, and the overlay that goes with it."""
    with ExitStack() as changes:
        for name, value in variables(os.environ, preload=True).items():
            changes.enter_context(change_env(name, value))
        yield

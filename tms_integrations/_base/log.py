"""The package's logger."""

import functools
import logging

logger = logging.getLogger("tms_integrations")


@functools.cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process has logged the same text before."""
    logger.warning("%s", message)

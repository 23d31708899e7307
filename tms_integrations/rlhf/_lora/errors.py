"""The error that `Rollout.share_weights` turns into a `RolloutError`."""


class CannotShareError(Exception):
    """Its text is the reason."""

"""Decides whether a push has left an engine with the weights that the trainer meant."""

from tms_integrations._engines.client.protocol import EngineError, Outcome
from tms_integrations._engines.wording import printable, some_of

_NAMES_HINT = (
    "Names have to be those of the model's checkpoint: merge a LoRA adapter into its base model, "
    "and take off the prefixes that wrappers add"
)


def require_valid(outcome: Outcome, strict: bool) -> None:
    """Raises EngineError with everything that is wrong, and what to do about it."""
    problems = [printable(outcome.failure)] if outcome.failure else []
    if outcome.unused and not outcome.loaded_any:
        count, names = len(outcome.unused), some_of(outcome.unused)
        problems.append(f"none of the {count} pushed tensors was loaded: {names}. {_NAMES_HINT}")
    elif not outcome.loaded_any:
        problems.append("none of the pushed tensors was loaded")
    elif outcome.unused and (strict or outcome.undefined):
        problems.append(describe_unused(outcome.unused))
    if outcome.undefined:
        problems.append(
            f"the push leaves {len(outcome.undefined)} parameters undefined, wholly or in part: "
            f"{some_of(outcome.undefined)}. Their old values were dropped, so push all of the "
            "model's tensors. To push only some in later steps, pass keep_weights=True"
        )
    if outcome.not_repeated:
        problems.append(
            f"the push lacks {len(outcome.not_repeated)} tensors that a failed push has "
            f"overwritten: {some_of(outcome.not_repeated)}. Push those too"
        )
    if problems:
        raise EngineError("; and ".join(problems))


def describe_unused(names: frozenset[str]) -> str:
    return f"{len(names)} pushed tensors were not loaded: {some_of(names)}. {_NAMES_HINT}"

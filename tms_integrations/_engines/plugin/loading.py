"""Finds out which of a push's tensors a model's `load_weights` uses.

The engines do not tell. One passes over a name that it does not know, and the other raises.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from tms_integrations._torch.watching import Use, watch

_Pair = tuple[str, torch.Tensor]


class LoadWatch:
    """Stands in for `model.load_weights` until `stop`. An unknown name is no error meanwhile."""

    def __init__(self, model: Any, after_load: Callable[[], None]) -> None:
        self._model = model
        self._after_load = after_load
        self._uses: dict[str, Use] = {}
        self._own_attribute = vars(model).get("load_weights")
        self._original = model.load_weights
        # The original's attributes are copied, because an engine may have flagged it with one.
        model.load_weights = functools.wraps(self._original)(functools.partial(self._load))

    def stop(self) -> None:
        if self._own_attribute is None:
            del self._model.load_weights
        else:
            self._model.load_weights = self._own_attribute

    def names(self, *, used: bool) -> set[str]:
        return {name for name, use in self._uses.items() if use.read == used}

    def _load(self, weights: Iterable[_Pair], *args: Any, **kwargs: Any) -> Any:
        def load(pairs: Iterable[_Pair]) -> Any:
            return self._original(pairs, *args, **kwargs)

        unread: dict[str, torch.Tensor] = {}

        def watched() -> Iterator[_Pair]:
            for name, tensor in weights:
                use = self._uses[name] = Use()
                unread[name] = watch(tensor, use)
                yield name, unread[name]
                if use.read:
                    unread.pop(name, None)

        pairs = watched()
        try:
            # A list stays a list, because some loaders go through theirs twice.
            result = load(list(pairs) if isinstance(weights, list) else pairs)
        except Exception as error:
            left = [pair for pair in unread.items() if not self._uses[pair[0]].read]
            result, refusals = self._load_singly(load, itertools.chain(left, pairs))
            if repr(error) not in refusals:
                raise
        finally:
            unread.clear()
        self._after_load()
        return result

    def _load_singly(
        self, load: Callable[[list[_Pair]], Any], pairs: Iterable[_Pair]
    ) -> tuple[set[str], set[str]]:
        """Returns what the loader says that it loaded, and its errors for unknown names.

        A name is unknown if the loader raises without so much as looking at the tensor.
        """
        loaded: set[str] = set()
        refusals = set()
        for name, tensor in pairs:
            try:
                loaded.update(load([(name, tensor)]) or ())
            except Exception as error:
                if self._uses[name].seen:
                    raise
                refusals.add(repr(error))
        return loaded, refusals

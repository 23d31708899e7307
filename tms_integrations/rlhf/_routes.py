"""Chooses each replica's transport, and tries it before the replica has anything to lose."""

from collections.abc import Mapping, Sequence

from tms_integrations._base.log import logger
from tms_integrations._engines.client.protocol import EngineError, NoAnswerError
from tms_integrations.rlhf._crew import Crew
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._replica import Replica
from tms_integrations.rlhf._transports import TRANSPORTS, Transport


class Routes:
    """A transport that failed its trial is not tried again for as long as a later one works."""

    def __init__(self, options: Options, kinds: Mapping[str, type[Transport]]) -> None:
        self.transports = {name: kind(options) for name, kind in kinds.items()}
        self._wanted = options.transport
        # Only the causes' texts, because an error's traceback would keep the caller's model alive.
        self._failed: dict[tuple[Replica, Crew], dict[str, str]] = {}

    def check(self, replica: Replica) -> None:
        """Raises EngineError if the way in which the engine was started rules out all."""
        obstacles = self._obstacles(replica)
        if all(obstacles.values()):
            raise _no_route(_errors(obstacles))

    def choose(
        self, replicas: Sequence[Replica], crew: Crew, failures: dict[int, Exception]
    ) -> dict[str, list[Replica]]:
        """The replicas for each transport. The error of one that has none goes into `failures`."""
        waiting = {one: self._obstacles(one) for one in replicas if one.index not in failures}
        causes = {
            one: _errors(self._failed.pop((one, crew), {})) | _errors(waiting[one])
            for one in waiting
        }
        chosen: dict[str, list[Replica]] = {name: [] for name in self.transports}
        for name, transport in self.transports.items():
            trying = [one for one in waiting if name in waiting[one] and name not in causes[one]]
            errors = transport.prepare(trying, crew)
            for replica in trying:
                error = errors.get(replica.index)
                if error is None:
                    chosen[name].append(replica)
                    self._failed[replica, crew] = {
                        earlier: str(cause) or repr(cause)
                        for earlier, cause in causes[replica].items()
                    }
                    del waiting[replica]
                    continue
                logger.info("%s cannot take weights by %s: %s", replica.name, name, error)
                causes[replica][name] = error
                if isinstance(error, NoAnswerError):
                    waiting[replica] = {}  # Each further trial would take another timeout.
        failures.update((replica.index, _no_route(causes[replica])) for replica in waiting)
        return chosen

    def _obstacles(self, replica: Replica) -> dict[str, str | None]:
        """Each transport that the replica may use, with what stands in its way."""
        found = {name: one.obstacle(replica.traits) for name, one in self.transports.items()}
        if self._wanted != "auto":
            return {self._wanted: found.get(self._wanted, f"{self._wanted!r} cannot carry it")}
        # A caller that gave a folder for an engine on another host means it to be used.
        return found if replica.location.on_this_host or found["disk"] else {"disk": None}


def _errors(obstacles: Mapping[str, str | None]) -> dict[str, Exception]:
    return {name: EngineError(text) for name, text in obstacles.items() if text}


def _no_route(causes: dict[str, Exception]) -> Exception:
    if len(causes) == 1:
        return next(iter(causes.values()))
    lines = [f"\n    {name}: {causes[name]}" for name in TRANSPORTS if name in causes]
    return EngineError("no transport works" + "".join(lines))

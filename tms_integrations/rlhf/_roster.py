"""Turns what the user passed as `engines` into connected replicas."""

import functools
from typing import Any, cast

from tms_integrations._engines.client.http import Server
from tms_integrations._engines.client.protocol import Client
from tms_integrations.rlhf._connect import engine_client, server_client
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._ray import ActorClient, is_actor
from tms_integrations.rlhf._replica import Location, Replica
from tms_integrations.rlhf._state import report
from tms_integrations.rlhf._threads import Jobs


def connect_all(
    engines: Any, options: Options, api_key: str | None, admin_api_key: str | None
) -> list[Replica]:
    if engines is None:
        return []
    given = list(engines) if isinstance(engines, list | tuple) else [engines]
    if not given:
        raise ValueError("the list of engines is empty; on a rank that drives none, pass None")

    # Whatever is wrong with the arguments themselves is raised here, before any connection.
    timeout = options.timeout
    targets: list[Server | ActorClient | Client] = []
    names: list[str] = []
    identities: list[object] = []
    for index, engine in enumerate(given):
        if isinstance(engine, str):
            server = Server(engine, api_key=api_key, admin_api_key=admin_api_key, timeout=timeout)
            targets.append(server)
            label = identity = server.url
        else:
            targets.append((ActorClient if is_actor(engine) else engine_client)(engine, timeout))
            label, identity = "Ray actor" if is_actor(engine) else type(engine).__name__, engine
        if identity in identities:
            raise ValueError(f"engines holds the same engine twice: {label}")
        identities.append(identity)
        names.append(f"replica {index} ({label})")

    replicas: dict[int, Replica] = {}

    def connect(index: int) -> None:
        replicas[index] = _connect(index, names[index], targets[index], options)

    work = {index: functools.partial(connect, index) for index in range(len(targets))}
    here = [index for index in work if not isinstance(targets[index], Server | ActorClient)]
    report("connecting", Jobs(work, here or [0]).finish(), names)
    return [replicas[index] for index in work]


def _connect(
    index: int, name: str, target: Server | ActorClient | Client, options: Options
) -> Replica:
    if isinstance(target, Server):
        client, location = server_client(target), Location(target.is_local(), target.own_address)
    elif isinstance(target, ActorClient):
        client, location = cast(Client, target), Location(target.connect(), target.own_address)
    else:
        client, location = target, Location(on_this_host=True, in_process=True)
    return Replica(index, name, client, options, location)

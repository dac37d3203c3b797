"""Asking several servers how they are, all at once, and choosing one for a new session."""

from __future__ import annotations

import contextlib
import dataclasses
import random
import threading
import time
from collections.abc import Iterator, Sequence
from queue import Empty, SimpleQueue

from grpc_health.v1.health_pb2 import (  # type: ignore[import-untyped, unused-ignore]
    HealthCheckRequest,
    HealthCheckResponse,
)

from outboard.wire.channel import Channel, opening_channels
from outboard.wire.connection import CONNECT_SECONDS
from outboard_proto import errors, rpc
from outboard_proto.addresses import Address
from outboard_proto.v1.status_pb2 import ServerStatus, StatusRequest

STRAGGLER_SECONDS = 0.5
"""The others get this long after the first healthy answer, and as long again as that one took."""

_LIMIT_SECONDS = CONNECT_SECONDS + 1  # so that a call's own error comes first

Outcome = ServerStatus | errors.Error


def roomiest(servers: Sequence[Address]) -> Address:
    """The healthy one with the most room, and then the fewest sessions."""
    outcomes = survey(servers)
    healthy = [(key, each) for key, each in outcomes.items() if isinstance(each, ServerStatus)]
    if not healthy:
        kinds = {type(each) for each in outcomes.values() if isinstance(each, errors.Error)}
        kind = kinds.pop() if len(kinds) == 1 else errors.Unavailable
        causes = " ".join(
            f"({number}) {error}" for number, error in enumerate(outcomes.values(), 1)
        )
        raise kind(f"none of the address's {len(servers)} servers can be used: {causes}")
    # Programs that start together spread over equal servers, whatever their own seeds.
    random.Random().shuffle(healthy)
    return max(healthy, key=lambda pair: (room(pair[1]), -len(pair[1].sessions)))[0]


def room(status: ServerStatus) -> int:
    """In bytes. Swapped arrays count, since they come back when their sessions wake."""
    limit = sum(pool.bytes_limit for pool in status.pools)
    return limit - status.bytes_in_use - status.bytes_swapped


def merged(servers: Sequence[Address]) -> list[Address]:
    """Make one of a name's IP addresses, if they all lead to one server.

    One that does not answer may be another server's, unless none of its IP version does.
    """
    answers = {key: each for key, each in survey(servers).items() if isinstance(each, ServerStatus)}
    ips = tuple(ip for server in answers for ip in server.ips)
    versions = {":" in ip for ip in ips}
    silent = [ip for server in servers if server not in answers for ip in server.ips]
    instances = {each.instance for each in answers.values()}
    if len(instances) != 1 or "" in instances or any((":" in ip) in versions for ip in silent):
        return list(servers)
    return [dataclasses.replace(next(iter(answers)), ips=ips)]


def survey(servers: Sequence[Address], waits_for_all: bool = False) -> dict[Address, Outcome]:
    """Each server's status, or why it is of no use."""
    outcomes: dict[Address, Outcome] = {
        server: _unusable(server, "did not answer in time") for server in servers
    }
    answers: SimpleQueue[tuple[Address, Outcome]] = SimpleQueue()
    started = time.monotonic()
    deadline = started + _LIMIT_SECONDS
    with opening_channels(), _Channels() as channels, contextlib.suppress(Empty):
        for server in outcomes:
            arguments = server, channels, answers
            threading.Thread(None, _ask, "outboard-survey", arguments, daemon=True).start()
        for _ in outcomes:
            server, outcome = answers.get(timeout=max(deadline - time.monotonic(), 0))
            outcomes[server] = outcome
            if isinstance(outcome, ServerStatus) and not waits_for_all:
                now = time.monotonic()
                deadline = min(deadline, now + STRAGGLER_SECONDS + (now - started))
    return outcomes


class _Channels(contextlib.AbstractContextManager["_Channels"]):
    """Leaving this ends the calls that are under way, and refuses any more."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: list[Channel] | None = []

    @contextlib.contextmanager
    def to(self, server: Address) -> Iterator[Channel]:
        with contextlib.closing(Channel(server)) as channel:
            with self._lock:
                if self._open is None:
                    raise errors.Cancelled("the survey is over")
                self._open.append(channel)
            yield channel

    def __exit__(self, *_: object) -> None:
        with self._lock:
            channels, self._open = self._open or [], None
        for channel in channels:
            channel.close()


def _ask(
    server: Address, channels: _Channels, answers: SimpleQueue[tuple[Address, Outcome]]
) -> None:
    try:
        with channels.to(server) as channel:
            status = channel.call("Status", StatusRequest(), ServerStatus)
            question = HealthCheckRequest(service=rpc.SERVICE)
            health = channel.call("Check", question, HealthCheckResponse, "grpc.health.v1.Health")
        if health.status != HealthCheckResponse.SERVING:
            raise _unusable(server, "is stopping, or its device does not work")
        answers.put((server, status))
    except errors.Error as error:
        answers.put((server, error))
    except Exception as error:  # such as a call on a channel that has just been closed
        answers.put((server, _unusable(server, f"could not be asked: {error}")))


def _unusable(server: Address, why: str) -> errors.Error:
    return errors.Unavailable(f"the Outboard server at {server} {why}")

"""Checks of the address: what it names and, of several servers, which a program would get."""

from __future__ import annotations

from typing import Any

from outboard.doctor.findings import Finding, Verdict
from outboard.wire import choosing, endpoint
from outboard_proto import errors
from outboard_proto.addresses import Address
from outboard_proto.sizes import format_size


class Addressee:
    """`text` is the address as the user gave it. With none, it looks for the user's own server."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.servers: list[Address] = []
        self.chosen = Address()

    def read(self) -> Finding:
        if not self.text:
            return self._find_own()
        self.servers = endpoint.servers(self.text)
        self.chosen = self.servers[0]
        names = list(map(str, self.servers))
        return Finding(", ".join(names), facts={"servers": names})

    def choose(self) -> Finding:
        """If none can be used, the first stays chosen, so that the later checks find out why."""
        outcomes = choosing.survey(self.servers, waits_for_all=True)
        each = [_summary(server, outcome) for server, outcome in outcomes.items()]
        notes = [it["fault"] or f"{it['server']} has {format_size(it['room'])} free" for it in each]
        healthy = [
            key for key, outcome in outcomes.items() if not isinstance(outcome, errors.Error)
        ]
        if not healthy:
            detail = f"none can be used; the checks below are of {self.chosen}"
            return Finding(detail, Verdict.FAILED, facts={"servers": each}, notes=notes)
        self.chosen = choosing.roomiest(healthy)
        detail = f"{len(healthy)} of {len(each)} can be used, and a program would get {self.chosen}"
        facts = {"servers": each, "chosen": str(self.chosen)}
        if len(healthy) < len(each):
            fix = f"To check another, set {endpoint.SERVER_VARIABLE} to its HOST:PORT"
            return Finding(detail, Verdict.WARNING, fix, facts, notes)
        return Finding(detail, facts=facts, notes=notes)

    def selector(self) -> str:
        """What OUTBOARD_SERVER must be for a program to get the chosen server."""
        chosen = self.chosen
        return str(Address(chosen.ips[0], chosen.port) if chosen.ips else chosen.place)

    def _find_own(self) -> Finding:
        try:
            self.chosen = endpoint.own_server()
        except errors.NotFound as error:
            fix = "Start `outboard serve` here, or ask a server's owner for an address"
            return Finding(str(error), Verdict.FAILED, fix)
        self.servers, self.text = [self.chosen], str(self.chosen)
        return Finding(
            f"{endpoint.ADDRESS_VARIABLE} is not set, but you have a server at {self.text}",
            Verdict.WARNING,
            f"For JAX to use it: export {endpoint.ADDRESS_VARIABLE}={self.text}",
            {"servers": [self.text]},
        )


def _summary(server: Address, outcome: choosing.Outcome) -> dict[str, Any]:
    if isinstance(outcome, errors.Error):
        return {"server": str(server), "room": None, "fault": str(outcome)}
    return {"server": str(server), "room": max(choosing.room(outcome), 0), "fault": None}

"""Who gets room on a full device, and whose arrays must go. No I/O, no locks and no clock.

Lost sessions' arrays go first, and then those that have been idle longest. A session that has had
room made for it gets a tenure several times as long as that took. While it stays busy, nobody takes
its room until the tenure is over, so sessions that do not fit together take turns, oldest claim
first, and spend most of their time computing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from outboard_server.memory.ledger import Account, Demand, Ledger
from outboard_server.tensors import READY, Storage, Tensor

IDLE_SECONDS = 0.25
MIN_TENURE, MAX_TENURE = 0.25, 60.0
TENURE_PER_SECOND_OF_MOVING = 6
STUCK_SECONDS = 10.0
"""A command that takes longer is not waited for, and its arrays are taken to be immovable."""
_SMALL_SHARE = 1 / 256  # of a pool: a claim for less need not queue
_SPARE_SHARE = 1 / 64


@dataclass(eq=False)
class Resident:
    """How a session has been using the devices."""

    account: Account
    last_used: float = -math.inf
    is_lost: bool = False
    tenure_start: float = -math.inf
    tenure_end: float = -math.inf
    claims: list[Claim] = field(default_factory=list)
    """Those that have their room."""
    flights: list[Claim] = field(default_factory=list)
    """Those whose programs have been dispatched, and have not ended."""

    @property
    def under_way(self) -> list[Claim]:
        return self.claims + self.flights

    def is_computing(self, now: float) -> bool:
        starts = [claim.since for claim in self.under_way]
        return bool(starts) and now - min(starts) < STUCK_SECONDS


@dataclass(eq=False)
class Claim:
    """A command's request for room, and for its inputs to be on their devices."""

    resident: Resident
    demand: Demand
    inputs: Sequence[Tensor]
    since: float = 0
    storages: set[Storage] = field(default_factory=set)
    needs: Sequence[int] = ()
    victims: list[Victim] = field(default_factory=list)
    is_feasible: bool = True
    is_arriving: bool = False
    """Arrays are being moved for it."""


Victim: TypeAlias = Resident | Storage
"""A resident stands for the buffers that only its tensors hold."""


class Line:
    def __init__(self, ledger: Ledger) -> None:
        self.residents: dict[Account, Resident] = {}
        self.waiting: list[Claim] = []
        self._ledger = ledger
        self._mover: Claim | None = None  # the room that is being freed is this one's

    def admit(self, claim: Claim, now: float) -> bool:
        """Give a claim its room and pin its inputs, or else keep it in line."""
        resident, demand, ledger = claim.resident, claim.demand, self._ledger
        account = resident.account
        resident.last_used = now
        claim.storages = {tensor.storage for tensor in claim.inputs if tensor.storage is not None}
        missing = [storage for storage in claim.storages if not storage.is_resident]
        claim.needs = needs = [
            growth + max(scratch - has, 0)
            for growth, scratch, has in zip(
                demand.growth, demand.scratch, account.scratch, strict=True
            )
        ]
        for storage in missing:
            needs[storage.type.pool] += storage.type.nbytes
        is_held_back = self.waiting and self._must_wait(claim, bool(missing), now)
        if is_held_back or self.shortage(claim) is not None:
            if claim not in self.waiting:
                self.waiting.append(claim)
            return False
        claim.is_arriving |= bool(missing) and not self._is_small(claim)
        self.withdraw(claim)
        claim.since = now
        resident.claims.append(claim)
        for pool, (growth, scratch) in enumerate(zip(demand.growth, demand.scratch, strict=True)):
            account.reserved[pool] += growth
            account.scratch[pool] = max(account.scratch[pool], scratch)
        for storage in claim.storages:
            storage.pins += 1
            storage.last_used = now
        for storage in missing:
            ledger.set_resident(storage, True)
        return True

    def arrived(self, claim: Claim, seconds_moving: float, now: float) -> None:
        resident = claim.resident
        if claim.is_arriving:
            claim.is_arriving = False
            if now >= resident.tenure_end:
                resident.tenure_start, resident.tenure_end = now, now + MIN_TENURE
            extended = resident.tenure_end + TENURE_PER_SECOND_OF_MOVING * seconds_moving
            resident.tenure_end = min(extended, resident.tenure_start + MAX_TENURE)
        claim.since = resident.last_used = now

    def release(self, claim: Claim, now: float) -> None:
        resident = claim.resident
        resident.claims.remove(claim)
        resident.last_used = now
        for pool, growth in enumerate(claim.demand.growth):
            resident.account.reserved[pool] -= growth
        for storage in claim.storages:
            storage.pins -= 1

    def withdraw(self, claim: Claim) -> None:
        if claim in self.waiting:
            self.waiting.remove(claim)
            claim.victims = []
        if self._mover is claim:
            self._mover = None

    def shortage(self, claim: Claim) -> tuple[int, int] | None:
        """The first pool that lacks room for a claim, and by how much."""
        mover = self._mover
        is_behind = mover is not None and mover is not claim and not self._is_small(claim)
        for pool, need in enumerate(claim.needs):
            if need:
                promised = mover.needs[pool] if mover is not None and is_behind else 0
                if (lack := need + promised - self._ledger.free(pool)) > 0:
                    return pool, lack
        return None

    def choose_victims(self, claim: Claim, now: float) -> list[Victim]:
        """Whose arrays a waiting claim may move out now. They start nothing new meanwhile."""
        if self._mover not in (None, claim):
            return []
        self._mover, claim.victims = None, []
        if (shortage := self.shortage(claim)) is None:
            claim.is_feasible = True
            return []
        pool, lack = shortage
        candidates = sorted(self._candidates(claim, pool, now), key=lambda each: each[0])
        claim.is_feasible = sum(size for _, size, _ in candidates) >= lack
        if not claim.is_feasible:
            # Stop the long programs that are in the way from being followed by others.
            others = [each for each in self.residents.values() if each is not claim.resident]
            claim.victims = [
                each for each in others if each.under_way and not each.is_computing(now)
            ]
            return []
        if self._is_behind_another(claim, now):
            return []
        # Its own other arrays go only if nobody else's will do.
        others_suffice = sum(size for rank, size, _ in candidates if not rank[0]) >= lack
        victims, spare = [], self.spare(pool)
        for rank, size, victim in candidates:
            if lack <= 0 and (isinstance(victim, Resident) or size > lack + spare):
                break
            if not self._is_protected(victim, claim, now) and not (rank[0] and others_suffice):
                victims.append(victim)
                lack -= size
        if lack > 0:
            return []
        self._mover, claim.victims = claim, victims
        claim.is_arriving = not self._is_small(claim)
        return victims

    def spare(self, pool: int) -> int:
        """What may be freed beyond the need, so that the next small claims search for nothing."""
        return int(self._ledger.capacities[pool] * _SPARE_SHARE)

    def is_safe(self, resident: Resident, now: float) -> bool:
        """Whether it is busy, and within its tenure."""
        if any(claim.is_arriving for claim in resident.claims):
            return True
        is_busy = now - resident.last_used < IDLE_SECONDS or resident.is_computing(now)
        return now < resident.tenure_end and is_busy and not resident.is_lost

    def _must_wait(self, claim: Claim, brings_arrays_back: bool, now: float) -> bool:
        if claim is self._mover:
            return False
        for other in self.waiting:
            if other is not claim and any(
                victim is claim.resident or victim in claim.storages for victim in other.victims
            ):
                return True
        return brings_arrays_back and self._is_behind_another(claim, now)

    def _is_behind_another(self, claim: Claim, now: float) -> bool:
        if self._is_small(claim) or now < claim.resident.tenure_end:
            return False
        return next((each for each in self.waiting if each.is_feasible), claim) is not claim

    def _is_small(self, claim: Claim) -> bool:
        pairs = zip(claim.needs, self._ledger.capacities, strict=True)
        return all(need <= capacity * _SMALL_SHARE for need, capacity in pairs)

    def _is_protected(self, victim: Victim, claim: Claim, now: float) -> bool:
        users = [victim] if isinstance(victim, Resident) else self._users(victim)
        return any(user is not claim.resident and self.is_safe(user, now) for user in users)

    def _users(self, storage: Storage) -> list[Resident]:
        return [self.residents[each] for each in storage.holders if each in self.residents]

    def _candidates(
        self, claim: Claim, pool: int, now: float
    ) -> Iterator[tuple[tuple[bool, bool, float, int], int, Victim]]:
        """Each with its rank, which starts with whether it is the claim's own, and its size."""
        if pool not in self._ledger.device_pools:
            return
        spared = set(claim.storages)
        for resident in self.residents.values():
            is_own = resident is claim.resident
            fixed = [claim] if is_own else []
            if is_own or not resident.is_computing(now):
                fixed += resident.under_way
            pinned = {tensor for each in fixed for tensor in each.inputs}
            spared.update(tensor.storage for tensor in pinned if tensor.storage is not None)
            size = resident.account.own[pool] - sum(
                tensor.type.nbytes
                for tensor in pinned
                if tensor.state is READY and tensor.storage is None and tensor.type.pool == pool
            )
            if not is_own and resident.is_computing(now):  # these end with its programs
                size += resident.account.scratch[pool] + resident.account.reserved[pool]
            if size > 0:
                last_used = now if resident.under_way else resident.last_used
                yield (is_own, not resident.is_lost, last_used, 0), size, resident
        for account in self._ledger.accounts:
            for storage in account.holdings:
                type = storage.type
                is_here = storage.is_resident and type.pool == pool
                is_here = is_here and next(iter(storage.holders)) is account  # so only once
                if is_here and type.nbytes and storage not in spared:
                    users = self._users(storage)
                    last_used = max([storage.last_used, *(user.last_used for user in users)])
                    is_wanted = not users or not all(user.is_lost for user in users)
                    rank = (claim.resident in users, is_wanted, last_used, -type.nbytes)
                    yield rank, type.nbytes, storage


def choose_tensors(tensors: Sequence[Tensor], lack: int) -> list[Tensor]:
    """Few tensors, and not much more than `lack` bytes of them."""
    chosen, ordered = [], sorted(tensors, key=lambda tensor: tensor.type.nbytes)
    while ordered and lack > 0:
        tensor = ordered.pop()
        if tensor.type.nbytes >= lack:
            tensor = next((each for each in ordered if each.type.nbytes >= lack), tensor)
        chosen.append(tensor)
        lack -= tensor.type.nbytes
    return chosen

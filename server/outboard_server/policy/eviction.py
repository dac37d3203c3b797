"""Who gets room on a full device, and whose arrays must go.

Lost sessions' arrays go first, and then those that have been idle longest. A session that has had
room made for it gets a minimum residency several times as long as that took. While it stays busy,
nobody takes its room until that is over, so sessions that do not fit together alternate, oldest
claim first, and spend most of their time computing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from outboard_server.policy.claims import STUCK_SECONDS, Claim, Resident
from outboard_server.policy.ledger import Account, Ledger
from outboard_server.tensors import Tensor

IDLE_SECONDS = 0.25
MIN_RESIDENCY, MAX_RESIDENCY = 0.25, 60.0
RESIDENCY_PER_SECOND_OF_MOVING = 6
_SMALL_SHARE = 1 / 256  # of a pool: a claim for less need not queue
_SPARE_SHARE = 1 / 64  # freed beyond the need, so that the next small claims search for nothing


class _Candidate(NamedTuple):
    is_own: bool
    is_wanted: bool
    last_used: float
    size: int
    victim: Resident | Tensor


class EvictionPolicy:
    def __init__(self, ledger: Ledger) -> None:
        self.residents: dict[Account, Resident] = {}
        self.waiting: list[Claim] = []
        self.room = 0
        """No device has less free. It is -1 while claims wait, so that nothing slips past them."""
        self._ledger = ledger
        self._mover: Claim | None = None  # the room that is being freed is this one's

    def admit(self, claim: Claim, now: float) -> list[Tensor] | None:
        """Give a claim its room and pin its inputs, or else keep it waiting and return None.

        Returns the inputs that must be brought back.
        """
        resident, demand, ledger = claim.resident, claim.demand, self._ledger
        account = resident.account
        missing = list({each: None for each in claim.inputs if each.swapped is not None})
        claim.needs = needs = [
            growth + max(scratch - has, 0)
            for growth, scratch, has in zip(
                demand.growth, demand.scratch, account.scratch, strict=True
            )
        ]
        for tensor in missing:
            needs[tensor.type.pool] += tensor.type.nbytes
        resident.last_used = now
        if (
            not ledger.moving.isdisjoint(missing)
            or (self.waiting and self._must_wait(claim, bool(missing), now))
            or self.shortage(claim) is not None
        ):
            if claim not in self.waiting:
                self.waiting.append(claim)
            self.room = -1
            return None
        claim.is_arriving |= bool(missing) and not self._is_small(claim)
        self.withdraw(claim)
        self.reserve(claim, now)
        for tensor in missing:
            ledger.start_move(tensor)
        self.room = -1 if self.waiting else min(map(ledger.free, ledger.device_pools))
        return missing

    def admit_at_once(self, claim: Claim, now: float) -> bool:
        """As `admit`, for the usual claim: there is plenty of room, and its inputs are there."""
        demand = claim.demand
        if demand.peak > self.room or demand.peaks[-1]:
            return False
        for tensor in claim.inputs:
            if tensor.swapped is not None:
                return False
        self.room -= demand.peak
        claim.resident.last_used = now
        self.reserve(claim, now)
        return True

    def reserve(self, claim: Claim, now: float) -> None:
        account, demand = claim.resident.account, claim.demand
        claim.since, claim.is_reserved = now, True
        claim.resident.claims.append(claim)
        for pool, growth, scratch in demand.pools:
            account.note_peak(pool, growth + scratch)
            account.reserved[pool] += growth
            if scratch > account.scratch[pool]:
                account.scratch[pool] = scratch
        claim.pinned += claim.inputs
        for tensor in claim.inputs:
            tensor.pins += 1
            if tensor.holders:
                self._ledger.last_used[tensor] = now

    def arrived(self, claim: Claim, now: float) -> None:
        resident = claim.resident
        if claim.is_arriving:
            claim.is_arriving = False
            if now >= resident.residency_end:
                resident.residency_start, resident.residency_end = now, now + MIN_RESIDENCY
            end = resident.residency_end + RESIDENCY_PER_SECOND_OF_MOVING * claim.seconds_moving
            resident.residency_end = min(end, resident.residency_start + MAX_RESIDENCY)
        claim.since = resident.last_used = now

    def filled(self, claim: Claim) -> None:
        """What it has made now counts as tensors."""
        if claim.is_reserved:
            claim.is_reserved = False
            for pool, growth, _ in claim.demand.pools:
                claim.resident.account.reserved[pool] -= growth

    def release(self, claim: Claim, now: float) -> None:
        resident = claim.resident
        if self.waiting:
            self.withdraw(claim)
        if claim in resident.claims:
            self.filled(claim)
            resident.claims.remove(claim)
            resident.last_used = now
            self._ledger.unpin(claim.pinned)
            for pool, _, scratch in claim.demand.pools:
                if scratch:
                    others = [each.demand.scratch[pool] for each in resident.claims]
                    resident.account.scratch[pool] = max(others, default=0)
        claim.inputs = claim.pinned = []

    def withdraw(self, claim: Claim) -> None:
        if claim in self.waiting:
            self.waiting.remove(claim)
            claim.victims = ()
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

    def movable(self, claim: Claim, pool: int, now: float) -> int:
        return sum(each.size for each in self._candidates(claim, pool, now))

    def choose(self, claim: Claim, now: float) -> list[Tensor]:
        """What to move out now for a waiting claim. Its victims start nothing new meanwhile."""
        if self._mover not in (None, claim):
            return []
        self._mover, claim.victims, claim.is_feasible = None, (), True
        if (shortage := self.shortage(claim)) is None:
            return []
        pool, lack = shortage[0], shortage[1] - self._draining(shortage[0], now)
        candidates = list(self._candidates(claim, pool, now)) if lack > 0 else []
        candidates.sort(key=lambda each: (*each[:3], -each.size))
        claim.is_feasible = sum(each.size for each in candidates) >= lack
        if not claim.is_feasible:
            # Stop the long programs that are in the way from being followed by others.
            others = [each for each in self.residents.values() if each is not claim.resident]
            claim.victims = [each for each in others if each.claims and not each.is_computing(now)]
            return []
        if self._is_behind_another(claim, now):
            return []
        # Its own other arrays go only if nobody else's will do.
        others_suffice = sum(each.size for each in candidates if not each.is_own) >= lack
        victims, left = [], lack
        spare = int(self._ledger.capacities[pool] * _SPARE_SHARE)
        for is_own, _, _, size, victim in candidates:
            if left <= 0 and (isinstance(victim, Resident) or size > left + spare):
                break
            if not self._is_protected(victim, claim, now) and not (is_own and others_suffice):
                victims.append(victim)
                left -= size
        if left > 0:
            return []
        self._mover, claim.victims = claim, victims
        claim.is_arriving = bool(victims) and not self._is_small(claim)
        return self._tensors_of(victims, set(claim.inputs), pool, lack + spare)

    def deadline(self, now: float) -> float:
        """When time alone may next change what `choose` decides."""
        times = [claim.gives_up_at for claim in self.waiting]
        for each in self.residents.values():
            times += [claim.since + STUCK_SECONDS for claim in each.claims]
            if each.residency_end > now:
                times += [each.residency_end, each.last_used + IDLE_SECONDS]
        return min((time for time in times if time > now), default=math.inf)

    def _tensors_of(
        self, victims: list[Resident | Tensor], spared: set[Tensor], pool: int, lack: int
    ) -> list[Tensor]:
        chosen = []
        for victim in victims:
            tensors = victim.tensors() if isinstance(victim, Resident) else [victim]
            movable = {
                each: None
                for each in tensors
                if (each.holders is None or each is victim)
                and each.type.pool == pool
                and each.type.nbytes
                and not (each.pins or each.swapped is not None or each in spared)
            }
            for tensor in choose_tensors(movable, lack):
                chosen.append(tensor)
                lack -= tensor.type.nbytes
        return chosen

    def _draining(self, pool: int, now: float) -> int:
        """What will be free when the programs that are running have ended."""
        if not self._ledger.draining.resident[pool]:
            return 0
        busy = [each for each in self.residents.values() if each.is_computing(now)]
        pinned = {tensor for each in busy for claim in each.claims for tensor in claim.pinned}
        dead = [each.type for each in pinned if each.payer is self._ledger.draining]
        return sum(type.nbytes for type in dead if type.pool == pool)

    def _must_wait(self, claim: Claim, brings_arrays_back: bool, now: float) -> bool:
        if claim is self._mover:
            return False
        wanted = {claim.resident, *claim.inputs}
        for other in self.waiting:
            if other is not claim and not wanted.isdisjoint(other.victims):
                return True
        return brings_arrays_back and self._is_behind_another(claim, now)

    def _is_behind_another(self, claim: Claim, now: float) -> bool:
        if self._is_small(claim) or now < claim.resident.residency_end:
            return False
        return next((each for each in self.waiting if each.is_feasible), claim) is not claim

    def _is_small(self, claim: Claim) -> bool:
        pairs = zip(claim.needs, self._ledger.capacities, strict=True)
        return all(need <= capacity * _SMALL_SHARE for need, capacity in pairs)

    def _is_protected(self, victim: Resident | Tensor, claim: Claim, now: float) -> bool:
        users = [victim] if isinstance(victim, Resident) else self._users(victim)
        return any(user is not claim.resident and _is_safe(user, now) for user in users)

    def _users(self, tensor: Tensor) -> list[Resident]:
        return [self.residents[each] for each in tensor.holders or () if each in self.residents]

    def _candidates(self, claim: Claim, pool: int, now: float) -> Iterator[_Candidate]:
        if pool not in self._ledger.device_pools:
            return
        spared = set(claim.inputs)
        for resident in self.residents.values():
            is_own, account = resident is claim.resident, resident.account
            is_computing = resident.is_computing(now)
            pinned = set(claim.inputs if is_own else ())
            if not is_computing or (is_own and any(each.calls_back for each in resident.claims)):
                pinned.update(*(each.pinned for each in resident.claims))
            spared |= pinned
            size = account.resident[pool] - account.shared[pool]
            for each in pinned:
                if each.payer is account and each.holders is None and each.type.pool == pool:
                    size -= each.type.nbytes * self._ledger.is_resident(each)
            if is_computing:  # these end with its programs
                size += account.scratch[pool] + account.reserved[pool]
            if size > 0:
                last_used = now if resident.claims else resident.last_used
                yield _Candidate(is_own, not resident.is_lost, last_used, size, resident)
        for tensor, last_used in self._ledger.last_used.items():
            type = tensor.type
            if type.pool == pool and type.nbytes and tensor.swapped is None:
                if tensor in spared:
                    continue
                users = self._users(tensor)
                last_used = max([last_used, *(user.last_used for user in users)])
                is_wanted = not users or not all(user.is_lost for user in users)
                yield _Candidate(claim.resident in users, is_wanted, last_used, type.nbytes, tensor)


def _is_safe(resident: Resident, now: float) -> bool:
    """Whether it is busy, and within its minimum residency."""
    if any(claim.is_arriving for claim in resident.claims):
        return True
    is_busy = now < resident.last_used + IDLE_SECONDS or resident.is_computing(now)
    return now < resident.residency_end and is_busy and not resident.is_lost


def choose_tensors(tensors: Iterable[Tensor], lack: int) -> list[Tensor]:
    """Few tensors, and not much more than `lack` bytes of them."""
    chosen, ordered = [], sorted(tensors, key=lambda tensor: tensor.type.nbytes)
    while ordered and lack > 0:
        tensor = ordered.pop()
        if tensor.type.nbytes >= lack:
            tensor = next((each for each in ordered if each.type.nbytes >= lack), tensor)
        chosen.append(tensor)
        lack -= tensor.type.nbytes
    return chosen

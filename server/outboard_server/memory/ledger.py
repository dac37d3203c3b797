"""Who holds how much memory, and whether more fits a quota. No I/O and no locks.

A pool is one device's memory; the last pool is the host's. Lists of bytes have an entry for each.
Two kinds of promise count as if they were held:

- A session's *slack* lets the server run small programs for it without opening the ledger.
- Its *credit* lets its client send commands without asking whether they fit.

Both are counted at their largest, so whoever finds too little room first has them taken back.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from outboard_proto.errors import ResourceExhausted
from outboard_proto.sizes import format_size
from outboard_server.tensors import Storage

MAX_SLACK = 64 << 20


class Demand:
    """What one command adds to each pool, and what more it needs there while it runs."""

    __slots__ = ("growth", "peak", "peaks", "scratch", "what")

    def __init__(self, what: str, growth: Sequence[int], scratch: Sequence[int]) -> None:
        self.what, self.growth, self.scratch = what, growth, scratch
        self.peaks: Sequence[int] = list(map(operator.add, growth, scratch))
        self.peak = sum(self.peaks)

    def plus(self, arrays: Iterable[tuple[int, int]]) -> Demand:
        """With more arrays, each as its pool and its bytes."""
        growth = list(self.growth)
        for pool, size in arrays:
            growth[pool] += size
        return Demand(self.what, growth, self.scratch)


@dataclass(eq=False)
class Tenant:
    """A token. Its estate pays for the variables of its sessions that have ended."""

    name: str
    quota: int | None = None
    accounts: list[Account] = field(default_factory=list)

    @property
    def estate(self) -> Account:
        return self.accounts[0]


class Account:
    """A session, or a token's estate."""

    def __init__(self, name: str, tenant: Tenant, quota: int | None, pools: int) -> None:
        self.name, self.tenant, self.quota = name, tenant, quota
        self.own = [0] * pools
        """Buffers that one tensor holds. The session's store counts them, without the ledger."""
        self.stored = [0] * pools
        self.swapped = [0] * pools
        """The storages that it pays for, on and off the devices."""
        self.owed = [0] * pools
        """What its accepted commands have yet to allocate. Counts against quotas alone."""
        self.reserved = [0] * pools
        self.scratch = [0] * pools
        """The room that its commands under way will fill, and their temporaries."""
        self.slack = self.granted = 0
        """The slack that is left, and all that has been given since it was last taken back."""
        self.credit = 0
        self.holdings: dict[Storage, int] = {}
        self.is_closed = False

    def owe(self, demand: Demand, sign: int) -> None:
        for pool, size in enumerate(demand.growth):
            self.owed[pool] += sign * size

    def held(self, pool: int) -> int:
        return self.own[pool] + self.stored[pool] + self.swapped[pool] + self.owed[pool]

    @property
    def total(self) -> int:
        return sum(self.own) + sum(self.stored) + sum(self.swapped) + sum(self.owed)

    @property
    def bytes_in_use(self) -> int:
        return sum(self.own[:-1]) + sum(self.stored[:-1])

    @property
    def least_quota(self) -> int | None:
        quotas = [quota for quota in (self.quota, self.tenant.quota) if quota is not None]
        return min(quotas, default=None)


class Ledger:
    def __init__(self, capacities: Sequence[int]) -> None:
        self.capacities = capacities
        self.device_pools = range(len(capacities) - 1)
        self.tenants: dict[str, Tenant] = {}
        self.accounts: list[Account] = []
        self.unowned = self._add("old versions", Tenant(""), None)
        """Pays for what its token has replaced or deleted, and other tokens still read."""

    def tenant(self, name: str) -> Tenant:
        if name not in self.tenants:
            self.tenants[name] = tenant = Tenant(name)
            self._add("its variables", tenant, None)
        return self.tenants[name]

    def open(self, name: str, quota: int | None, token: str, token_quota: int | None) -> Account:
        tenant = self.tenant(token)
        tenant.quota = token_quota
        return self._add(name, tenant, quota)

    def _add(self, name: str, tenant: Tenant, quota: int | None) -> Account:
        account = Account(name, tenant, quota, len(self.capacities))
        tenant.accounts.append(account)
        self.accounts.append(account)
        return account

    def close(self, account: Account) -> None:
        """What it still holds, it holds for variables."""
        if account.is_closed:
            return
        estate = account.tenant.estate
        for storage, count in list(account.holdings.items()):
            self.hold(estate, storage, count)
            if storage.payer is account:
                self._set_payer(storage, estate)
            self.drop(account, storage, count)
        account.is_closed = True
        account.tenant.accounts.remove(account)
        self.accounts.remove(account)

    def hold(self, account: Account, storage: Storage, count: int = 1) -> None:
        """The first to hold a storage pays for it. A later holder never inherits the charge."""
        account = account.tenant.estate if account.is_closed else account
        account.holdings[storage] = account.holdings.get(storage, 0) + count
        storage.holders[account] = None
        if storage.payer is None:
            self._set_payer(storage, account)

    def drop(self, account: Account, storage: Storage, count: int = 1) -> None:
        account = account.tenant.estate if account.is_closed else account
        account.holdings[storage] -= count
        if not account.holdings[storage]:
            del account.holdings[storage], storage.holders[account]
            if (payer := storage.payer) is not None and payer not in storage.holders:
                self._set_payer(storage, self._heir(storage, payer.tenant))

    def _heir(self, storage: Storage, tenant: Tenant) -> Account | None:
        """A reader's quota had no say in how large the array is, so its job must not fail now."""
        if any(holder.tenant is tenant for holder in storage.holders):
            return tenant.estate
        return self.unowned if storage.holders else None

    def check_hoard(self, tenant: Tenant) -> None:
        """No quota counts old versions, so a token that keeps too many may attach no more."""
        held = {each for account in tenant.accounts for each in account.holdings}
        size = sum(each.type.nbytes for each in held if each.payer is self.unowned)
        if size > (limit := sum(self.capacities[:-1])):
            raise ResourceExhausted(
                f"the token {tenant.name!r} still holds {format_size(size)} of shared arrays that "
                f"have since been replaced, more than the devices' {format_size(limit)}; free the "
                "old versions first"
            )

    def set_resident(self, storage: Storage, is_resident: bool) -> None:
        self._count(storage, -1)
        storage.is_resident = is_resident
        self._count(storage, 1)

    def _set_payer(self, storage: Storage, payer: Account | None) -> None:
        self._count(storage, -1)
        storage.payer = payer
        self._count(storage, 1)

    def _count(self, storage: Storage, sign: int) -> None:
        if (payer := storage.payer) is not None:
            counts = payer.stored if storage.is_resident else payer.swapped
            counts[storage.type.pool] += sign * storage.type.nbytes

    def free(self, pool: int) -> int:
        used = 0
        for each in self.accounts:
            used += each.granted + each.own[pool] + each.stored[pool]
            used += each.reserved[pool] + each.scratch[pool]
        return self.capacities[pool] - used

    def headroom(self, account: Account) -> float:
        """What its quotas leave, its own credit included."""
        room, tenant = math.inf, account.tenant
        if account.quota is not None:
            room = account.quota - account.total - account.granted
        if tenant.quota is not None:
            taken = sum(each.granted + each.total + each.credit for each in tenant.accounts)
            room = min(room, tenant.quota - taken + account.credit)
        return room

    def charge(self, account: Account, demand: Demand) -> bool:
        """Count a command as owed, if it fits the session's credit or its limits."""
        growth = sum(demand.growth)
        if demand.peak <= account.credit:
            account.credit -= growth
        elif self.fits(account, demand):
            account.credit = int(min(account.credit, self.headroom(account) - growth))
        else:
            return False
        account.owe(demand, 1)
        return True

    def fits(self, account: Account, demand: Demand) -> bool:
        peak = demand.peak
        return not peak or (
            peak <= self.headroom(account) and self._overfull_pool(account, demand) is None
        )

    def _overfull_pool(self, account: Account, demand: Demand) -> int | None:
        """A session may hold no more than it could if it had the devices to itself."""
        for pool, need in enumerate(demand.peaks):
            if need and account.held(pool) + need > self.capacities[pool]:
                return pool
        return None

    def promises_in_the_way(self, account: Account, demand: Demand) -> list[Account]:
        """The token's other sessions, if the demand would fit without their slack and credit."""
        others = [each for each in account.tenant.accounts if each is not account]
        promised = [each for each in others if each.granted or each.credit]
        quota = account.tenant.quota
        if (
            quota is None
            or sum(each.total for each in others) + account.total + demand.peak > quota
        ):
            return []
        return promised if self._fits_session(account, demand) else []

    def _fits_session(self, account: Account, demand: Demand) -> bool:
        is_within = account.quota is None or account.total + demand.peak <= account.quota
        return is_within and self._overfull_pool(account, demand) is None

    def refusal(self, account: Account, demand: Demand) -> ResourceExhausted:
        scratch, tenant = sum(demand.scratch), account.tenant
        need = f"{demand.what} needs {format_size(demand.peak)}"
        if scratch:
            need += f" ({format_size(scratch)} of it for temporaries)"
        if account.quota is not None and account.total + demand.peak > account.quota:
            state = f"this session holds {format_size(account.total)} of its quota of "
            state += format_size(account.quota)
        elif tenant.quota is None or demand.peak <= self.headroom(account):
            pool = self._overfull_pool(account, demand) or 0
            place = "the device's" if pool in self.device_pools else "the host's"
            state = f"this session holds {format_size(account.held(pool))} of {place} "
            state += format_size(self.capacities[pool])
        else:
            taken = {each: each.total for each in tenant.accounts}
            largest = sorted(filter(taken.__getitem__, taken), key=lambda each: -taken[each])[:3]
            shares = ", ".join(
                f"{'this session' if each is account else each.name} {format_size(taken[each])}"
                for each in largest
            )
            state = f"the token {tenant.name!r} holds {format_size(sum(taken.values()))} of its "
            state += f"quota of {format_size(tenant.quota)}" + (f" ({shares})" if shares else "")
            if silent := self.promises_in_the_way(account, demand):
                names = " and ".join(each.name for each in silent[:3])
                state += f", and the rest is promised to {names}, which does not answer"
        return ResourceExhausted(f"{need}, but {state}; free some arrays first")

    def grant_credit(self, account: Account, need: int = 0) -> int:
        """Add to a credit of `need`, which must fit, a share of what is left. It never shrinks.

        It stays small beside the free memory, so that a client asks before a large allocation and
        hears at the call if no room can be made for it.
        """
        share = (self.headroom(account) - need) / (2 * (len(account.tenant.accounts) - 1))
        for pool in self.device_pools:
            capacity = self.capacities[pool]
            physical = max(self.free(pool) / 4, capacity / 64)
            share = min(share, physical, (capacity - account.held(pool) - need) / 2)
        account.credit = max(account.credit, need + int(max(share, 0)))
        return account.credit

    def grant_slack(self, account: Account, at_least: int = 0) -> None:
        """`at_least` is room that has just been made for something that the credit covers."""
        room = self.headroom(account) - account.credit
        free = min(map(self.free, self.device_pools))
        for pool in self.device_pools:
            room = min(room, self.capacities[pool] - account.held(pool) - account.granted)
        slack = int(max(min(MAX_SLACK, room / 8, free / 8), min(at_least, free), 0))
        account.slack += slack
        account.granted += slack

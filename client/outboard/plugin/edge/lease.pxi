# Counting what commands add to the session's memory. See `outboard.wire.lease`.

cdef uint64_t array_overhead = ARRAY_OVERHEAD

MOST_BYTES = 1 << 61

cdef struct Need:
    Log* log
    int64_t peak
    uint64_t executable  # or else 0, for an array in `memory`
    uint64_t memory
    bint donates


cdef inline bint can_spend(Log* log, int64_t peak) noexcept nogil:
    """Needs the lock."""
    return peak == 0 or (peak <= log.granted - log.spent and log.spent <= log.refill_at)


cdef object call_top_up(void* context, bint interrupted):
    cdef Need* need = <Need*>context
    (<Outbox>need.log.owner).client.top_up(
        need.peak, need.executable, need.memory, need.donates, interrupted
    )


cdef Error* lock_within_lease(Need need) noexcept nogil:
    """Takes the lock, unless it returns the reason why the command does not fit."""
    cdef Error* error
    lock()
    while not can_spend(need.log, need.peak) and need.log.failure == NULL:
        unlock()
        error = call_python(call_top_up, &need)
        if error != NULL:
            return error
        lock()
    return NULL


cdef class Balance:
    cdef Log* log

    def __cinit__(self, Outbox outbox):
        self.log = outbox.log

    @property
    def spent(self):
        return self.log.spent

    def spend(self, int64_t added, int64_t peak):
        lock()
        cdef bint allowed = can_spend(self.log, peak)
        if allowed:
            self.log.spent += added
        unlock()
        return allowed

    def allow(self, int64_t granted, int64_t refill_at):
        lock()
        self.log.granted, self.log.refill_at = granted, refill_at
        unlock()

# The queue between PJRT's callers and the sending thread. See `outboard.wire.outbox.Outbox`.
#
# A record is its kind, the number of words that follow, and those words.

cdef enum Record:
    RELEASE
    PYTHON_ITEM
    EXECUTE
    FETCH
    WAIT
    COPY
    SAVE


cdef Error* log_failure(Log* log) noexcept nogil:
    """Needs the lock."""
    return copy_error(log.failure)


cdef uint64_t* append(Log* log, Record kind, size_t count) noexcept nogil:
    """Needs the lock. Returns the words to fill."""
    cdef size_t end = log.length + 2 + count
    if end > log.capacity:
        log.capacity = 2 * end + 256
        log.words = <uint64_t*>realloc(log.words, log.capacity * sizeof(uint64_t))
        if log.words == NULL:
            abort()
    cdef uint64_t* record = log.words + log.length
    log.length = end
    record[0] = kind
    record[1] = count
    return record + 2


cdef void publish(Log* log, Urgency urgency) noexcept nogil:
    """Give up the lock, and wake the sender if it should hurry."""
    cdef bint wake = urgency > log.urgency or log.idle
    if urgency > log.urgency:
        log.urgency = urgency
    log.idle = False
    unlock()
    if wake:
        pthread_cond_broadcast(&log.changed)


cdef uint64_t reserve_ids(Log* log, size_t count) noexcept nogil:
    """Needs the lock."""
    log.next_id += count
    return log.next_id - count


cdef void release_id(Log* log, uint64_t id) noexcept nogil:
    """Gives up the lock."""
    if log.failure != NULL:
        unlock()
        return
    append(log, RELEASE, 1)[0] = id
    publish(log, RIDES_ALONG)


cdef object call_pace(void* log, bint interrupted):
    (<Outbox>(<Log*>log).owner).client.pace((<Log*>log).pace_every, interrupted)


cdef void pace(Log* log) noexcept nogil:
    """Now and then, let Python hold back a caller that runs too far ahead."""
    lock()
    log.unpaced += 1
    cdef bint due = log.unpaced >= log.pace_every
    if due:
        log.unpaced = 0
    unlock()
    if due:
        free(call_python(call_pace, log))


cdef list integers(uint64_t* words, size_t count):
    return [words[index] for index in range(count)]


cdef class Outbox:
    """`client` makes commands of the records, paces callers and uploads for them.

    In a forked child, `parent` uploads and answers events instead.
    """

    cdef Log* log
    cdef public object client, children
    cdef readonly object parent
    cdef readonly dict host_copies

    def __cinit__(self, int pace_every, double gather_seconds):
        self.log = <Log*>allocate(sizeof(Log))
        self.log.next_id = 1
        self.log.forks = forks
        self.log.pace_every = pace_every
        self.log.gather_seconds = gather_seconds
        self.log.owner = <PyObject*>self
        Py_INCREF(self)
        self.host_copies = {}
        pthread_cond_init(&self.log.changed, NULL)

    def new_ids(self, size_t count):
        lock()
        cdef uint64_t first = reserve_ids(self.log, count)
        unlock()
        return first

    def put(self, item, bint awaited=True):
        Py_INCREF(item)
        lock()
        append(self.log, PYTHON_ITEM, 1)[0] = <size_t><PyObject*>item
        publish(self.log, AWAITED if awaited else COMMAND)

    def release(self, uint64_t id):
        lock()
        release_id(self.log, id)

    def close(self, exception):
        cdef Error* error = error_from(exception)
        lock()
        self.log.failure = error
        if self.log.forks == forks:
            publish(self.log, AWAITED)
        else:  # a forked child, whose copy of the condition has a waiter that does not exist
            unlock()

    def set_inherited(self, uint64_t below):
        lock()
        self.log.inherited_below = below
        unlock()

    def set_parent(self, parent):
        self.parent = parent
        self.log.has_parent = parent is not None

    def take(self, timeout):
        cdef Log* log = self.log
        cdef double seconds = -1 if timeout is None else timeout
        cdef uint64_t* words
        cdef size_t length
        with nogil:
            lock()
            wait_for_records(log, seconds)
            words, length = log.words, log.length
            log.words, log.length, log.capacity, log.urgency = NULL, 0, 0, RIDES_ALONG
            unlock()
        try:
            return self.decode(words, length)
        finally:
            free(words)

    cdef list decode(self, uint64_t* words, size_t length):
        cdef list items = [], released = None
        cdef uint64_t* record = words
        cdef uint64_t* body
        while record < words + length:
            body = record + 2
            if record[0] == RELEASE:
                if released is None:
                    released = []
                    items.append(released)
                released.append(body[0])
            else:
                released = None
                items.append(self.decode_command(record[0], body, record[1]))
            record = body + record[1]
        return items

    cdef object decode_command(self, uint64_t kind, uint64_t* body, size_t count):
        if kind == EXECUTE:
            return decode_execute(self.client, body)
        if kind == FETCH:
            return self.client.fetch(
                body[0], body[1], body[2], body[3], body[4], integers(body + 5, count - 5)
            )
        if kind == WAIT:
            return self.client.wait(body[0], body[1], body[2])
        if kind == COPY:
            return self.client.copy(body[0], body[1], body[2])
        if kind == SAVE:
            return self.children.save(body[0], body[1])
        item = <object><PyObject*><size_t>body[0]
        Py_DECREF(item)
        return item


cdef void wait_for_records(Log* log, double seconds) noexcept nogil:
    """Needs the lock."""
    if seconds >= 0:
        wait_for_command(log, seconds)
    while seconds < 0 and log.length == 0 and log.failure == NULL:
        log.idle = True
        pthread_cond_wait(&log.changed, &mutex)
    # Too short a time to sleep through: waking again would take as long.
    cdef double deadline = now() + log.gather_seconds
    while log.urgency == COMMAND and now() < deadline:
        unlock()
        sched_yield()
        lock()


cdef double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9


cdef void wait_for_command(Log* log, double seconds) noexcept nogil:
    cdef timespec deadline
    clock_gettime(CLOCK_REALTIME, &deadline)
    deadline.tv_nsec += <long>(seconds * 1e9)
    deadline.tv_sec += deadline.tv_nsec // 1000000000
    deadline.tv_nsec %= 1000000000
    while log.urgency == RIDES_ALONG and log.failure == NULL:
        if pthread_cond_timedwait(&log.changed, &mutex, &deadline) != 0:
            return

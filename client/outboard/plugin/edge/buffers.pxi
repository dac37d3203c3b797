# PJRT_Buffer: an id on the server, and all that the host may ask about it.

cdef struct BufferArgs:
    size_t struct_size
    void* extension_start
    Buffer* buffer

cdef struct BufferFlagArgs:
    BufferArgs base
    c_bool value

cdef struct BufferTypeArgs:
    BufferArgs base
    int value

cdef struct BufferPointerArgs:
    BufferArgs base
    void* value

cdef struct BufferSizeArgs:
    BufferArgs base
    size_t value

cdef struct BufferListArgs:
    BufferArgs base
    void* values
    size_t count

cdef struct BufferCopyArgs:
    BufferArgs base
    Object* destination
    Buffer* copy

cdef struct MemoryLayout:
    size_t struct_size
    void* extension_start
    size_t inner_struct_size
    void* inner_extension_start
    const int64_t* values  # minor_to_major if tiled, else byte strides
    size_t count
    const int64_t* tile_dims
    const size_t* tile_dim_sizes
    size_t num_tiles
    int is_strides

cdef struct ToHostArgs:
    BufferArgs base
    MemoryLayout* host_layout
    void* destination
    size_t size
    Event* event

cdef struct FromHostArgs:
    size_t struct_size
    void* extension_start
    Object* client
    const void* data
    int dtype
    const int64_t* dims
    size_t rank
    const int64_t* byte_strides
    size_t num_byte_strides
    int host_buffer_semantics
    Object* device
    Object* memory
    MemoryLayout* device_layout
    Event* done_with_host_buffer
    Buffer* buffer

cdef struct Upload:
    FromHostArgs* args
    uint64_t id

cdef struct LayoutSerializeArgs:
    size_t struct_size
    void* extension_start
    Layout* layout
    const char* data
    size_t size
    void* backing
    void (*deleter)(void*) noexcept nogil


cdef class Pattern:
    """What buffers of one dtype, shape, memory and layout have in common."""

    cdef Buffer* buffer

    def __cinit__(
        self, int dtype, dims, Handle memory, size_t layout, size_t host_size, size_t device_size
    ):
        self.buffer = <Buffer*>allocate(sizeof(Buffer) + len(dims) * sizeof(int64_t))
        self.buffer.dtype = dtype
        self.buffer.rank = len(dims)
        for axis, length in enumerate(dims):
            self.buffer.dims[axis] = length
        self.buffer.memory = memory.object
        self.buffer.layout = <Layout*>layout
        self.buffer.host_size = host_size
        self.buffer.device_size = device_size

    def __dealloc__(self):
        free(self.buffer)


cdef dict layouts = {}


def layout_address(bytes text):
    """A PJRT_Layouts_MemoryLayout. A program has few, so they are kept for ever."""
    cdef Layout* layout
    if text not in layouts:
        layout = <Layout*>allocate(sizeof(Layout))
        layout[0] = Layout(text, len(text))
        layouts[text] = <size_t>layout
    return layouts[text]


cdef Buffer* new_buffer(Buffer* pattern, uint64_t id) noexcept nogil:
    cdef size_t size = sizeof(Buffer) + pattern.rank * sizeof(int64_t)
    cdef Buffer* buffer = <Buffer*>allocate(size)
    memcpy(buffer, pattern, size)
    buffer.id = id
    buffer.ready = NULL
    return buffer


def share(size_t address):
    """Return the id of a buffer that is about to be published."""
    (<Buffer*>address).shared = True
    return (<Buffer*>address).id


def expect_host_copy(size_t address):
    """Return a buffer's outbox, id and layout. Its end will drop that id from `host_copies`."""
    cdef Buffer* buffer = <Buffer*>address
    if buffer.deleted:
        raise InvalidArgumentError("Buffer has been deleted or donated.")
    buffer.has_host_copy = True
    layout = buffer.layout.text[:buffer.layout.size].decode()
    return <Outbox>buffer.memory.log.owner, buffer.id, layout


cdef object call_drop_host_copy(void* context, bint interrupted):
    cdef Buffer* buffer = <Buffer*>context
    (<Outbox>buffer.memory.log.owner).host_copies.pop(buffer.id, None)


cdef Error* unusable(Buffer* buffer) noexcept nogil:
    """Needs the lock."""
    if buffer.deleted:
        return new_error(INVALID_ARGUMENT, "Buffer has been deleted or donated.")
    return log_failure(buffer.memory.log)


cdef Error* unreadable(Buffer* buffer) noexcept nogil:
    """Needs the lock."""
    return NULL if buffer.memory.log.has_parent and not buffer.deleted else unusable(buffer)


cdef Error* buffer_delete(BufferArgs* args) noexcept nogil:
    lock()
    if args.buffer.deleted:
        unlock()
    else:
        args.buffer.deleted = True
        save_for_children(args.buffer)
        release_id(args.buffer.memory.log, args.buffer.id)
    if args.buffer.has_host_copy:
        args.buffer.has_host_copy = False
        free(call_python(call_drop_host_copy, args.buffer))
    return NULL


cdef Error* buffer_destroy(BufferArgs* args) noexcept nogil:
    if args.buffer != NULL:
        buffer_delete(args)
        if args.buffer.ready != NULL:
            lock()
            drop_event(args.buffer.ready)
            unlock()
        free(args.buffer)
    return NULL


cdef Error* buffer_is_deleted(BufferFlagArgs* args) noexcept nogil:
    args.value = args.base.buffer.deleted
    return NULL


cdef Error* buffer_is_on_cpu(BufferFlagArgs* args) noexcept nogil:
    args.value = False  # it means this process's memory
    return NULL


cdef Error* buffer_element_type(BufferTypeArgs* args) noexcept nogil:
    args.value = args.base.buffer.dtype
    return NULL


cdef Error* buffer_dimensions(BufferListArgs* args) noexcept nogil:
    args.values = args.base.buffer.dims
    args.count = args.base.buffer.rank
    return NULL


cdef Error* buffer_dynamic_dimensions(BufferListArgs* args) noexcept nogil:
    args.values = NULL
    args.count = 0
    return NULL


cdef Error* buffer_size(BufferSizeArgs* args) noexcept nogil:
    args.value = args.base.buffer.device_size
    return NULL


cdef Error* buffer_device(BufferPointerArgs* args) noexcept nogil:
    args.value = args.base.buffer.memory.device
    return NULL


cdef Error* buffer_memory(BufferPointerArgs* args) noexcept nogil:
    args.value = args.base.buffer.memory
    return NULL


cdef Error* buffer_layout(BufferPointerArgs* args) noexcept nogil:
    args.value = args.base.buffer.layout
    return NULL


cdef void no_deleter(void* backing) noexcept nogil:
    pass


cdef Error* layout_serialize(LayoutSerializeArgs* args) noexcept nogil:
    args.data = args.layout.text
    args.size = args.layout.size
    args.backing = NULL
    args.deleter = no_deleter
    return NULL


cdef Error* buffer_ready_event(BufferPointerArgs* args) noexcept nogil:
    """Never fails: jaxlib aborts if it does. A failure goes into the event."""
    cdef Buffer* buffer = args.base.buffer
    cdef Log* log = buffer.memory.log
    cdef Event* event
    cdef uint64_t* record
    lock()
    cdef Error* error = unreadable(buffer)
    if error != NULL:
        event = new_event(1)
        event.ready, event.error = True, error
        unlock()
    elif buffer.ready != NULL and buffer.ready.ready and buffer.ready.error == NULL:
        event = &ready_event
        unlock()
    elif log.has_parent:
        event = pending_event(log, buffer.id, 2)
        ask_parent(log)
    else:
        event = pending_event(log, buffer.id, 2)
        record = append(log, WAIT, 3)
        record[0], record[1], record[2] = reserve_ids(log, 1), buffer.id, <size_t>event
        publish(log, AWAITED)
    args.value = event
    return NULL


cdef bint is_row_major(MemoryLayout* layout) noexcept nogil:
    cdef size_t axis
    if layout.is_strides:
        return False
    for axis in range(layout.count):
        if layout.values[axis] != <int64_t>(layout.count - 1 - axis):
            return False
    return True


cdef Error* buffer_to_host(ToHostArgs* args) noexcept nogil:
    cdef Buffer* buffer = args.base.buffer
    cdef Log* log = buffer.memory.log
    cdef MemoryLayout* layout = args.host_layout
    cdef size_t axis, rank = 0  # 0 unless the host wants the axes in another order
    if args.destination == NULL:
        args.size, args.event = buffer.host_size, NULL
        return NULL
    if args.size < buffer.host_size:
        return new_error(INVALID_ARGUMENT, "the host buffer is smaller than the array")
    if layout != NULL and not is_row_major(layout):
        if layout.is_strides or layout.count != buffer.rank:
            return new_error(UNIMPLEMENTED, "a host layout must be an order of the axes")
        rank = buffer.rank
    lock()
    cdef Error* error = unreadable(buffer)
    if error != NULL:
        unlock()
        return error
    # The buffer keeps the event too: an array that has been fetched is known to be ready.
    drop_event(buffer.ready)
    args.event = buffer.ready = pending_event(log, buffer.id, 3, rank)
    args.event.destination, args.event.size = args.destination, buffer.host_size
    for axis in range(rank):
        args.event.minor_to_major[axis] = layout.values[axis]
    if log.has_parent:
        ask_parent(log)
        return NULL
    cdef uint64_t* record = append(log, FETCH, 5 + rank)
    record[0], record[1], record[2] = reserve_ids(log, 1), buffer.id, <size_t>args.event
    record[3], record[4] = <size_t>args.destination, buffer.host_size
    memcpy(record + 5, args.event.minor_to_major, rank * sizeof(uint64_t))
    publish(log, AWAITED)
    return NULL


cdef Error* buffer_copy(BufferCopyArgs* args) noexcept nogil:
    cdef Buffer* source = args.base.buffer
    cdef Log* log = source.memory.log
    pace(log)
    cdef uint64_t size = source.host_size + array_overhead
    cdef Error* error = lock_within_lease(Need(log, size, 0, args.destination.memory.id, False))
    if error != NULL:
        return error
    error = unusable(source)
    if error != NULL:
        unlock()
        return error
    args.copy = new_buffer(source, reserve_ids(log, 1))
    log.spent += size
    args.copy.shared = args.copy.has_host_copy = False
    args.copy.memory = args.destination.memory
    cdef uint64_t* record = append(log, COPY, 3)
    record[0], record[1], record[2] = args.copy.id, source.id, args.copy.memory.id
    publish(log, COMMAND)
    return NULL


cdef object call_upload(void* context, bint interrupted):
    cdef Upload* upload = <Upload*>context
    cdef FromHostArgs* args = upload.args
    cdef Object* memory = args.memory if args.memory != NULL else args.device.memory
    cdef MemoryLayout* layout = args.device_layout
    cdef Pattern pattern
    cdef Outbox outbox = <Outbox>memory.log.owner
    pattern, shared = (outbox.parent if memory.log.has_parent else outbox.client).upload(
        upload.id,
        args.dtype,
        tuple([args.dims[axis] for axis in range(args.rank)]),
        memory.id,
        <size_t>args.data,
        [args.byte_strides[axis] for axis in range(args.num_byte_strides)],
        None if layout == NULL else [layout.values[axis] for axis in range(layout.count)],
        interrupted,
    )
    args.buffer = new_buffer(pattern.buffer, upload.id)
    args.buffer.shared = shared
    args.buffer.has_host_copy = memory.log.has_parent


cdef Error* buffer_from_host(FromHostArgs* args) noexcept nogil:
    """Python copies the data before it returns, whatever the host would allow."""
    lock()
    cdef Upload upload = Upload(args, reserve_ids(args.client.log, 1))
    unlock()
    args.done_with_host_buffer = &ready_event
    return call_python(call_upload, &upload)

# PJRT_Error.

cdef struct ErrorArgs:
    size_t struct_size
    void* extension_start
    Error* error

cdef struct ErrorMessageArgs:
    ErrorArgs base
    const char* message
    size_t message_size

cdef struct ErrorCodeArgs:
    ErrorArgs base
    int code


cdef Error* sized_error(int code, const char* message, size_t size) noexcept nogil:
    cdef Error* error = <Error*>allocate(sizeof(Error) + size)
    error.code = code
    error.size = size
    memcpy(error.message, message, size)
    return error


cdef Error* new_error(int code, const char* message) noexcept nogil:
    return sized_error(code, message, strlen(message))


cdef Error* copy_error(Error* error) noexcept nogil:
    return NULL if error == NULL else sized_error(error.code, error.message, error.size)


cdef Error* error_from(exception):
    if exception is None:
        return NULL
    known = isinstance(exception, OutboardError)
    text = str(exception) if known else f"Outboard's plugin failed: {exception!r}"
    cdef bytes message = text.encode(errors="backslashreplace")
    return sized_error(exception.code if known else INTERNAL, message, len(message))


cdef void error_destroy(ErrorArgs* args) noexcept nogil:
    free(args.error)


cdef void error_message(ErrorMessageArgs* args) noexcept nogil:
    args.message = args.base.error.message
    args.message_size = args.base.error.size


cdef Error* error_get_code(ErrorCodeArgs* args) noexcept nogil:
    args.code = args.base.error.code
    return NULL


from outboard_proto.errors import Error as OutboardError, InvalidArgument as InvalidArgumentError


def callback_error(int code, size_t message, size_t size):
    """A PJRT_Error for a host's callback to return."""
    return <size_t>sized_error(code, <const char*>message, size)


def take_error(size_t address):
    """Free a PJRT_Error, and return its code and message."""
    cdef Error* error = <Error*>address
    outcome = error.code, error.message[:error.size].decode(errors="replace")
    free(error)
    return outcome

# Python's buffer protocol for jaxlib's arrays, which jaxlib offers only in this process's memory.
#
# A buffer that claimed to be in it would make every download a blocking call that ignores Ctrl-C.

cdef extern from *:
    """
    #define GET_BUFFER_SLOT(type) (&((PyTypeObject*)(type))->tp_as_buffer->bf_getbuffer)
    """
    ctypedef int (*getbufferproc)(PyObject*, Py_buffer*, int) noexcept
    getbufferproc* GET_BUFFER_SLOT(object)
    int get_buffer_of "PyObject_GetBuffer"(object, Py_buffer*, int) noexcept

cdef getbufferproc jaxlib_get_buffer
cdef object host_view


cdef int get_buffer(PyObject* array, Py_buffer* view, int flags) noexcept:
    """The view belongs to the host copy, so it outlives the array and holds no device memory."""
    PyErr_Clear()  # PyTorch asks again with the refusal of a writable view still set
    try:
        found = host_view(<object>array)
    except BaseException as raised:
        failure = raised
    else:
        if found is None:
            return jaxlib_get_buffer(array, view, flags)
        if isinstance(found, str):
            PyErr_SetObject(BufferError, found)
            return -1
        return get_buffer_of(found, view, flags)
    if PyThread_get_thread_ident() == main_thread().ident:
        interruption = failure, failure.__traceback__
        Py_INCREF(interruption)
        Py_AddPendingCall(raise_if_dropped, <void*>interruption)
    PyErr_SetObject(type(failure), failure)
    return -1


cdef int raise_if_dropped(void* interruption) noexcept:
    """NumPy drops whatever the buffer protocol raises, Ctrl-C too, and goes on to wait again."""
    exception, traceback = <object>interruption
    Py_DECREF(<object>interruption)
    if exception.__traceback__ is not traceback:  # it has reached the program
        return 0
    PyErr_SetObject(type(exception), exception)
    return -1


def export_buffers(array_type, find_view):
    """Call it once. `find_view(array)` gives a view, a reason, or None to leave it to jaxlib."""
    global jaxlib_get_buffer, host_view
    host_view = find_view
    jaxlib_get_buffer = GET_BUFFER_SLOT(array_type)[0]
    GET_BUFFER_SLOT(array_type)[0] = get_buffer

"""The processes of a running `outboard serve`."""

import psutil


def device_process(server):
    """The child that does the serving. `server.process` only supervises it."""
    (child,) = psutil.Process(server.process.pid).children()
    return child


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

"""A server that imports this has a device that `steering.SteeredServer` can hold up or fill."""

import os
from pathlib import Path

import jax

from outboard_server.compiler.compilation import Compilation
from outboard_server.policy import fair_queue
from outboard_server.worker.local import LocalWorker
from outboard_server.xla.errors import translating
from outboard_server.xla.executables import Executable

FOLDER = Path(os.environ["FAULTS_FOLDER"])

# Or a held program would keep others off its device only for a moment.
fair_queue.MIN_OVERDUE = fair_queue.MAX_OVERDUE = 3600


def pass_gate(name):
    """A gate is a pipe, which the test keeps open for as long as it likes."""
    if (gate := FOLDER / f"gate-{name}").exists():
        gate.read_bytes()


def allocate(step, consumed=()):
    """Refuse as XLA does, while arrays take more than the step's marker says."""
    if (marker := FOLDER / f"limit-{step}").exists():
        with (FOLDER / "attempts").open("a") as attempts:
            attempts.write(".")
        if sum(each.nbytes for each in jax.live_arrays()) > int(marker.read_text()):
            for buffer in consumed:
                buffer.delete()
            raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: Out of memory in the {step}")


def before(owner, name):
    def install(fault):
        original = getattr(owner, name)

        def call(*arguments):
            fault(*arguments)
            return original(*arguments)

        setattr(owner, name, call)

    return install


@before(Executable, "_arguments")
def _launch(executable, buffers):
    pass_gate(executable.description.name.rpartition("_")[2])
    allocate("launch")
    allocate("donation", [buffers[position] for position in executable.donated])


@before(Executable, "_outputs")
def _results(*_):
    allocate("results")


@before(Compilation, "load")
def _load(*_):
    with translating():
        allocate("compile")


@before(LocalWorker, "read")
def _read(*_):
    pass_gate("read")

"""The op API's commands: ops, functions, gradients, variables and checkpoints."""

from outboard_server.eager.commands import OpCommands
from outboard_server.eager.shared import SharedOps

__all__ = ["OpCommands", "SharedOps"]

"""Turns programs into executables: each one once, and where a failure harms nobody else."""

from outboard_server.compiler.compiles import Compiler
from outboard_server.compiler.fork_server import start_fork_server

__all__ = ["Compiler", "start_fork_server"]

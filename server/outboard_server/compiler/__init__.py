"""Turns programs into executables: each one once, and where a failure harms nobody else."""

from outboard_server.compiler.compiles import Compiler
from outboard_server.compiler.nursery import fork_nursery

__all__ = ["Compiler", "fork_nursery"]

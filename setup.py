"""Builds the plugin's compiled edge. Everything else is in pyproject.toml."""

import sys

if sys.platform == "win32":
    sys.exit("Outboard does not run on Windows itself; use WSL2, and install it there")

from Cython.Build import cythonize
from setuptools import Extension, setup

edge = Extension("outboard.plugin._edge", ["client/outboard/plugin/_edge.pyx"])
setup(ext_modules=cythonize([edge], build_dir="build/cython"))

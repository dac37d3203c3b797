"""Builds the plugin's compiled edge. Everything else is in pyproject.toml."""

from Cython.Build import cythonize
from setuptools import Extension, setup

edge = Extension("outboard.plugin._edge", ["client/outboard/plugin/_edge.pyx"])
setup(ext_modules=cythonize([edge], build_dir="build/cython"))

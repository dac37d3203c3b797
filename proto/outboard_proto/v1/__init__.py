"""Stubs of the `outboard.v1` protocol. `make stubs` regenerates them."""

"""Outboard."""

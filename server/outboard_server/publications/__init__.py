"""Containers of variables as wholes: publishing, attaching, and keeping them on disk."""

"""The systems under comparison, each behind the interface in `peers.interface`."""

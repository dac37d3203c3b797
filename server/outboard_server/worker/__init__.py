"""The devices, behind an interface that takes handles."""

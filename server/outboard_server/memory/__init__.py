"""Sharing device memory: quotas, and moving arrays off a full device and back."""

"""Sharing device time: who runs next, and the threads that wait for it."""

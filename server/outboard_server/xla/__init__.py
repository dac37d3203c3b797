"""The adapter over jaxlib. No other part of the server touches its private API."""

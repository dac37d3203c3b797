"""The client's end of a session, which both front ends send their commands through."""

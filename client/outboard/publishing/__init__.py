"""Publishing trees of arrays and attaching them: what the two front ends have in common."""

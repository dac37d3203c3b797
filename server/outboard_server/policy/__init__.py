"""Who gets memory and device time, and when. No I/O, no locks and no threads."""

"""One client's session: a state machine with no I/O, and the runner that does what it asks.

commands ─► SessionState.handle(event) ─► actions ─► runner ─► worker
                     ▲                                  │
                     └──── outcomes, decisions, ticks ──┘
"""

"""A server that imports this has limits which a test can reach in a moment."""

from outboard_server.opapi import runs
from outboard_server.session import compiles, graph, launches, leases, table, window

table.MAX_TENSORS = launches.MAX_TENSORS = runs.MAX_TENSORS = 100
table.MAX_IDS, graph.MAX_TASKS = 150, 50
object.__setattr__(launches.EXECUTABLE, "limit", 3)
compiles.MAX_WAITING_COMPILES, compiles.MAX_STAGED_BYTES = 2, 8 << 20
leases.MAX_WAITING_RESERVES = 2
window.MAX_BYTES = 16 << 20

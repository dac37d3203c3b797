"""A server that imports this has limits which a test can reach in a moment."""

from outboard_server import background, store
from outboard_server.commands import credit, downloads, programs, uploads

store.MAX_TENSORS, store.MAX_IDS, store.MAX_WAITING_JOBS = 100, 150, 50
background.MAX_TASKS = 200
programs.MAX_EXECUTABLES, programs.MAX_WAITING_COMPILES = 3, 2
uploads.MAX_STAGED_BYTES = 8 << 20
credit.MAX_WAITING_RESERVES = 2
downloads.MAX_UNCOUNTED_BYTES = 16 << 20

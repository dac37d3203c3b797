"""A server that imports this behaves as if the kernel allowed programs 300 memory mappings."""

import gc

from outboard_server.xla.loader import Loader

for each in gc.get_objects():
    if isinstance(each, Loader):
        each._limit = each._limit._replace(mappings=300)

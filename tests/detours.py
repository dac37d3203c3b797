"""Sends a client's lanes through the `Proxy` that it was pointed at, so that they can be cut.

By itself, a client takes no lane past a proxy. Here it opens one straight to the server, and then
hands the socket to the proxy.
"""

import os
import socket

from outboard.wire import transport_dialing

PORTS = set()
"""Those of this process's proxies."""
PRELUDE = "import detours; detours.install()\n"


def door(port):
    return f"\0outboard-test-proxy-{port}"


def install(set_attribute=setattr):
    direct_ends, open_transport = transport_dialing.direct_ends, transport_dialing.open_transport

    def any_ends(route, offer):
        is_proxied = route.end.port != offer.port
        return ("127.0.0.1", "127.0.0.1") if is_proxied else direct_ends(route, offer)

    def open_and_hand_over(channel, offer, wanted):
        lane = open_transport(channel, offer, wanted)
        if offer.port and channel.route.end.port != offer.port:
            descriptor = lane.socket.fileno()
            is_blocking = os.get_blocking(descriptor)
            with socket.socket(socket.AF_UNIX) as detour:
                detour.connect(door(channel.route.end.port))
                socket.send_fds(detour, [lane.name.encode()], [descriptor])
                detour.recv(1)
                detour.setblocking(is_blocking)
                os.dup2(detour.fileno(), descriptor, inheritable=False)
        return lane

    set_attribute(transport_dialing, "direct_ends", any_ends)
    set_attribute(transport_dialing, "open_transport", open_and_hand_over)

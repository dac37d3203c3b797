"""How frames reach a session and leave it: the ports, gRPC calls, sockets and shared memory."""

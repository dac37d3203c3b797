"""The gRPC methods of the Outboard service."""

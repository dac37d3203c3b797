"""Reading safetensors and TensorFlow checkpoints from under the server's data folder."""

from outboard_server.checkpoints.checkpoint import Checkpoint
from outboard_server.checkpoints.discovery import open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]

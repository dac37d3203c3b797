"""Adds the server's activity to `jax.profiler`'s traces.

PJRT's profiler extension cannot: jaxlib crashes unless its table has the exact size of its own,
which changes between releases.
"""

from __future__ import annotations

import logging
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from outboard.plugin import jax_internals
from outboard.wire.recordings import ServerRecording
from outboard.wire.stream import CommandStream
from outboard_proto import errors
from outboard_proto.formats.profile_pb2 import Space
from outboard_proto.v1.recordings_pb2 import RecordingCommand

_log = logging.getLogger("outboard")

_RUNS = "plugins/profile"
_HOST_PLANE, _TASK_PLANE = "/host:CPU", "Task Environment"
_SERVER_PLANE = "/device:CUSTOM:Outboard server"  # viewers show only planes with names they know


def include_server(current_stream: Callable[[], CommandStream | None]) -> None:
    def start(local_session: Any, options: Any = None) -> Any:
        options, started = options or jax_internals.ProfileOptions(), time.perf_counter()
        local, stream = local_session(options), current_stream()
        if stream is None:
            return local
        return _JointSession(local, options.session_id, started, stream)

    jax_internals.ProfilerSession.wrap(start)


class _JointSession:
    """Stands in for jaxlib's ProfilerSession. Without the server's part, it is just that."""

    def __init__(self, local: Any, name: str, started: float, stream: CommandStream) -> None:
        self._local, self._name, self._started = local, name, started
        self._remote: ServerRecording | None = None
        try:
            self._remote = ServerRecording(stream, RecordingCommand.SUBJECT_SERVER)
        except errors.Error as error:
            _warn(error)

    def stop(self) -> bytes:
        own = bytes(self._local.stop())
        # Protobuf merges messages that lie end to end. Of two planes of a name, the first counts.
        return self._remote_planes() + own

    def export(self, profile: bytes, folder: str) -> None:
        self._local.export(profile, folder)

    def stop_and_export(self, folder: str) -> None:
        if not self._name:
            self.export(self.stop(), folder)
            return
        with tempfile.TemporaryDirectory() as scratch:  # `export` names the run by the time
            self.export(self.stop(), scratch)
            (run,) = Path(scratch, _RUNS).iterdir()
            shutil.copytree(run, Path(folder, _RUNS, self._name), dirs_exist_ok=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._local, name)

    def stop_and_get_profile_data(self) -> Any:
        return jax.profiler.ProfileData.from_serialized_xspace(self.stop())

    def _remote_planes(self) -> bytes:
        remote, self._remote = self._remote, None
        if remote is None:
            return b""
        try:
            recording, clock = remote.stop(grace=0)
        except errors.Error as error:
            _warn(error)
            return b""
        shift = round((clock.ours(recording.started) - self._started) * 1e9)
        planes = [
            plane
            for plane in Space.FromString(recording.profile).planes
            if plane.name != _TASK_PLANE
        ]
        for plane in planes:
            if plane.name == _HOST_PLANE:
                plane.name = _SERVER_PLANE
            for line in plane.lines:
                line.timestamp_ns += shift
        return Space(planes=planes).SerializeToString()


def _warn(error: errors.Error) -> None:
    _log.warning("outboard: this profile lacks the server's activity: %r", error)

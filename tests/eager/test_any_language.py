"""The worked example in the docs, and reflection: neither uses Outboard's own packages."""

import re
import sys

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from servers import REPOSITORY, run_command


def test_the_worked_example_runs_on_freshly_generated_stubs(server, tmp_path):
    page = (REPOSITORY / "docs/any-language.md").read_text()
    blocks = dict(re.findall(r"```(sh|python|text)\n(.*?)```", page, re.DOTALL)[::-1])
    (tmp_path / "proto").symlink_to(REPOSITORY / "proto")
    script = f'cd {tmp_path}\npython() {{ {sys.executable} "$@"; }}\n{blocks["sh"]}'
    generated = run_command("sh", "-ec", script)
    assert generated.returncode == 0, generated.stderr
    proof = "\nimport sys\nassert 'outboard' not in sys.modules and '/stubs/' in pb.__file__\n"
    (tmp_path / "stubs/example.py").write_text(blocks["python"] + proof)
    result = run_command(
        sys.executable, tmp_path / "stubs/example.py", server.parsed, server.parsed.token
    )
    assert result.stdout == blocks["text"], result.stderr


class WithToken(grpc.StreamStreamClientInterceptor):
    def __init__(self, token):
        self._metadata = [("authorization", f"Bearer {token}")]

    def intercept_stream_stream(self, continuation, details, requests):
        class Details(grpc.ClientCallDetails):
            method, timeout, metadata, credentials = details.method, None, self._metadata, None

        return continuation(Details(), requests)


def test_reflection_describes_the_op_commands(server):
    with grpc.insecure_channel(str(server.parsed)) as channel:
        database = ProtoReflectionDescriptorDatabase(
            grpc.intercept_channel(channel, WithToken(server.parsed.token))
        )
        assert "outboard.v1.Outboard" in database.get_services()
        service = DescriptorPool(database).FindServiceByName("outboard.v1.Outboard")
    message = service.methods_by_name["Session"].input_type
    for field in ("commands", "op", "run", "operation", "op", "attributes", "value", "shape"):
        message = message.fields_by_name[field].message_type
    assert list(message.fields_by_name) == ["lengths", "unknown_rank"]

"""Damaged commands fail, or end their own session. The server and a bystander go on."""

import queue
import random
from collections import Counter

import grpc
import numpy as np
import pytest

from outboard_proto import attributes, errors, framing
from outboard_proto.v1.outboard_pb2 import Batch, Command, Hello, Replies
from processes import device_process
from robustness.mutations import capped, damage_bytes, damage_message
from robustness.raw import RawClient, adder, spec

EXECUTABLE, A, B, PENDING, VARIABLE, TRACE, FUNCTION, CHECKPOINT, SNAPSHOT, PUBLISH = range(1, 11)
PAIR = np.int32([1, 2]).tobytes()
WORDS = ["Sub", "Split", "Reshape", "Const", "Shape", "Assert", "shape", "axis", "dtype", "value"]
WORDS += ["model", "w", "rows", "sliced/ckpt", "training", "owner"]
_STRIDE = 1 << 16  # between ids, since a command may make many


def op(name, **values):
    wire = {key: attributes.to_wire(value, key) for key, value in values.items()}
    return {"op": {"name": name, "attributes": wire}}


def run(operation, *inputs):
    return Command(op={"run": {"operation": operation, "inputs": inputs}})


def step(**kind):
    return {"trace_step": {"trace": TRACE, **kind}}


GRADIENT = {"forward": {"function": FUNCTION}, "outputs": [0], "inputs": [0]}
SET_UP = [
    (Command(id=EXECUTABLE, compile={}), adder(2).tobytes()),
    (Command(id=A, upload={"spec": spec(2)}), PAIR),
    (Command(id=B, upload={"spec": spec(2)}), PAIR),
    (Command(id=PENDING, declare={"spec": spec(None)}), b""),
    (Command(id=VARIABLE, op={"open_variable": {"name": "w", "spec": spec(2)}}), b""),
    (Command(id=TRACE, op={"begin_trace": {}}), b""),
    (Command(op=step(parameter=spec(None))), b""),
    (Command(op=step(node={"operation": op("Sub"), "inputs": [0, 0]})), b""),
    (Command(id=FUNCTION, op=step(finish={"outputs": [1]})), b""),
    (Command(id=CHECKPOINT, op={"open_checkpoint": {"path": "sliced/ckpt"}}), b""),
    (
        Command(id=PUBLISH, op={"publish": {"container": "model", "names": ["w"], "tensors": [B]}}),
        b"",
    ),
    (Command(id=SNAPSHOT, op={"open_publication": {"name": "model"}}), b""),
]
WITH_DATA = [
    *SET_UP,
    (Command(attach={"tensor": PENDING, "spec": spec(2)}), PAIR),
    (Command(upload={"spec": spec(4)}, more_size=8), PAIR),
    (Command(upload={"spec": spec(0, 2)}), b""),
    (Command(chunk={}), PAIR),
    (Command(callback_result={}), PAIR),
]
WITHOUT_DATA = [
    Command(nothing={}, release=[A]),
    Command(fail={"failure": {"code": 10}}),
    Command(copy={"tensor": A, "memory": 1}),
    Command(copy={"tensor": PENDING, "memory": 2}),
    Command(execute={"executable": EXECUTABLE, "inputs": [A, B], "keep": [0]}),
    Command(execute={"executable": EXECUTABLE, "inputs": [B, PENDING], "completion": 99}),
    Command(wait={"tensor": A}),
    Command(analyze_cost={"executable": EXECUTABLE}),
    Command(get_memory_stats={"device_id": 1}),
    Command(get_default_layout={"spec": spec(2, 3)}),
    Command(reserve={"bytes": 1 << 20, "memory": 1}),
    Command(reserve={"bytes": 8, "executable": EXECUTABLE, "unspent": 8}),
    Command(await_recall={}),
    run(op("Sub"), A, PENDING),
    run(op("Shape"), A),
    run(op("Reshape", shape=[1, 2]), A),
    run(op("Split", axis=0, num_split=2), A),
    run(op("Const", value=np.int32([1]))),
    run({"function": FUNCTION, "record": True}, A),
    run({"gradient": GRADIENT}, A, B),
    *(run({"access": {"variable": VARIABLE, "action": action}}) for action in (0, 4)),
    *(run({"access": {"variable": VARIABLE, "action": action}}, A) for action in (1, 2)),
    *(
        Command(op=request)
        for request in [
            {"describe": {"tensor": PENDING, "need": 1}},
            {"sync": {}},
            {"list_variables": {"container": "model", "name": "w"}},
            {"find_connected": {"gradient": GRADIENT, "dtypes": [11]}},
            {"show_function": {"function": FUNCTION, "optimized": True}},
            {"read_checkpoint": {"checkpoint": CHECKPOINT, "name": "rows"}},
            {"get_progress": {"checkpoint": CHECKPOINT}},
            {"read_published": {"snapshot": SNAPSHOT}},
            {"open_publication": {"name": "sliced/ckpt", "checkpoint": True}},
            {"list_publications": {}},
            {"unpublish": {"container": "model", "variable": "w"}},
            step(set_shape={"tensor": 0, "shape": {"lengths": [2]}}),
            step(node={"operation": {"gradient": GRADIENT}, "inputs": [0, 1]}),
            step(finish={"variables": [{"variable": VARIABLE, "parameter": 0, "assigned": 1}]}),
        ]
    ),
]
SEEDS = WITH_DATA + [(command, b"") for command in WITHOUT_DATA]


def copied(command, data):
    copy = Command(data_size=len(data))
    copy.MergeFrom(command)
    return copy


def frame(command, data=b""):
    return framing.encode(Batch(commands=[command]), [data])


class Episode:
    """One session. Every fetch in it must be answered, unless the server ends it."""

    def __init__(self, channel, token, counts):
        self.sent = []
        self._frames, self._counts = queue.SimpleQueue(), counts
        self._call = channel.stream_stream("/outboard.v1.Outboard/Session")(
            iter(self._frames.get, None),
            metadata=[("authorization", f"Bearer {token}")],
            timeout=90,
        )

    def play(self, chance):
        try:
            self._frames.put(framing.encode(Batch(hello=Hello(protocol_version=1))))
            for command, data in SET_UP:
                self._frames.put(frame(copied(command, data), data))
            self._await({EXECUTABLE, FUNCTION, CHECKPOINT, SNAPSHOT})
            self._await(self._send_damaged(chance))
        except grpc.RpcError as end:
            assert end.code().name in ("INVALID_ARGUMENT", "UNIMPLEMENTED"), end
            self._counts["sessions ended"] += 1
        finally:
            self._frames.put(None)
            self._call.cancel()

    def _send_damaged(self, chance):
        ids, fetches = list(range(11)), set()
        for id in range(3 * _STRIDE, 43 * _STRIDE, _STRIDE):
            seed, data = chance.choice(SEEDS)
            command = copied(seed, data)
            command.id = id
            for _ in range(chance.choice([0, 1, 1, 2, 3])):
                # Damage to the envelope mostly ends the session, so that is kept rare.
                kind = command.WhichOneof("kind")
                part = getattr(command, kind) if kind and chance.random() < 0.98 else command
                if part is command.op and part.WhichOneof("kind"):
                    part = getattr(part, part.WhichOneof("kind"))
                damage_message(chance, part, ids, WORDS)
            ids.append(command.id)
            self.sent.append(command)
            whole = frame(command, data)
            self._frames.put(damage_bytes(chance, whole) if chance.random() < 0.005 else whole)
            self._frames.put(frame(Command(id=id - 1, fetch={"tensor": command.id})))
            fetches.add(id - 1)
        self._frames.put(frame(Command(id=_STRIDE, release=ids, get_memory_stats={})))
        self._counts["commands"] += len(self.sent)
        return fetches | {_STRIDE}

    def _await(self, ids):
        while ids:
            for reply in framing.decode(Replies, next(self._call))[0].replies:
                assert reply.failure.code != errors.Internal.code, reply
                self._counts[reply.WhichOneof("kind")] += 1
                ids.discard(reply.id)


@pytest.mark.parametrize(
    "seeds",
    [range(25), pytest.param(range(25, 1525), marks=pytest.mark.fuzz)],
    ids=["short", "long"],
)
@pytest.mark.timeout(1800)
def test_damaged_commands_harm_nobody_else(cramped, seeds):
    counts, child = Counter(), device_process(cramped)
    bystander = RawClient(cramped.address)
    kept = bystander.put(values := np.arange(1 << 16, dtype=np.int32))
    with grpc.insecure_channel(str(cramped.parsed)) as channel, capped(child, 4 << 30):
        for seed in seeds:
            episode = Episode(channel, cramped.parsed.token, counts)
            try:
                episode.play(random.Random(seed))
                np.testing.assert_array_equal(bystander.get(kept), values)
            except BaseException as error:
                error.add_note(f"Seed {seed} sent {[str(each)[:300] for each in episode.sent]}")
                raise
    bystander.close()
    print("\n", dict(counts))
    assert counts["array"] and counts["failure"]
    assert device_process(cramped) == child

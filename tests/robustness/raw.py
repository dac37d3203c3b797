"""A client that sends the protocol's commands as they are."""

import numpy as np

from outboard.wire.receivers import Answer
from outboard.wire.stream import CommandStream
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.outboard_pb2 import Command
from robustness.visiting import persistently

_ADD = """
func.func @main(%a: {type} {{tf.aliasing_output = 0 : i32}}, %b: {type}) -> {type} {{
  %sum = stablehlo.add %a, %b : {type}
  return %sum : {type}
}}
"""


def spec(*shape):
    return TensorSpec(shape, "int32").to_wire()


def adder(length):
    """The text of a program that adds two vectors, and consumes the first."""
    return np.frombuffer(_ADD.format(type=f"tensor<{length}xi32>").encode(), np.uint8)


class RawClient:
    def __init__(self, address):
        self.stream = persistently(CommandStream, address)
        self.id = self.stream.welcome.session_id
        self.close = self.stream.close

    def make(self, *arrays, **kind):
        id = self.stream.new_ids()
        self.stream.send(Command(id=id, **kind), arrays)
        return id

    def ask(self, *arrays, **kind):
        return self.stream.request(Command(**kind), arrays)[0]

    def ask_later(self, *arrays, **kind):
        answer = Answer()
        self.stream.send(Command(id=self.stream.new_ids(), **kind), arrays, answer)
        return answer

    def put(self, array):
        return self.make(array, upload={"spec": spec(*array.shape)})

    def get(self, id):
        return np.frombuffer(self.stream.request(Command(fetch={"tensor": id}))[1], np.int32)

    def catch_up(self):
        """Return once the server has taken all that was sent."""
        self.ask(get_memory_stats={})

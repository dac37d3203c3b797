"""Moves a session's tiny idle arrays off the device, where each takes a tenth of the memory.

A buffer costs kilobytes of bookkeeping however small it is, and programs keep every step's loss.
Moving takes time, so it is only for sessions whose quota counts that bookkeeping.
"""

from __future__ import annotations

from outboard_server.session.graph import TaskGraph
from outboard_server.tensors import SMALL_BYTES, Tensor
from outboard_server.worker.interface import Worker

STRIDE = 1024
"""How many more buffers a session must have before the next sweep."""
_SHARE_PER_SWEEP = 16  # of its ids, since a sweep looks at them all


class Packer:
    def __init__(self, graph: TaskGraph, worker: Worker) -> None:
        self.threshold = STRIDE
        self._graph, self._worker = graph, worker
        self._seen: set[int] = set()
        self._moving: Tensor | None = None  # one of those that are on their way
        self._hopeless_at = -1

    def sweep(self) -> None:
        """Pack what the last sweep saw too, so that no step's own arrays go and come back."""
        idle = self._idle()
        old = [tensor for id, tensor in idle.items() if id in self._seen]
        self._seen = idle.keys() - self._seen
        self._pack(old)

    def compact(self) -> bool:
        """Pack all that can be, before a refusal. Says whether any is on its way."""
        graph = self._graph
        is_worth_it = STRIDE // 4 < graph.account.buffers != self._hopeless_at
        if is_worth_it and self._moving not in graph.ledger.moving:
            self._pack(tensors := list(self._idle().values()))
            self._hopeless_at = graph.account.buffers - len(tensors)
        return self._moving in graph.ledger.moving

    def _idle(self) -> dict[int, Tensor]:
        if self._graph.inline is not None:
            return {}
        return {
            id: each
            for id, each in self._graph.table.items()
            if each.__class__ is Tensor
            and each.swapped is None
            and 0 < each.type.nbytes <= SMALL_BYTES
            and each.holds == 1
            and not (each.pins or each.holders)
            and self._worker.is_computed(each.buffer)
        }

    def _pack(self, tensors: list[Tensor]) -> None:
        graph = self._graph
        stride = max(STRIDE, len(graph.table) // _SHARE_PER_SWEEP)
        self.threshold = graph.account.buffers - len(tensors) + stride
        if tensors:
            self._moving = tensors[-1]
            graph.admission.evict(tensors, None, graph.account)

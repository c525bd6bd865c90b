"""Write a routine whose instructions wait for each other as several short loops over the tile.

A CPU looks about a hundred instructions ahead. In a long chain, as in exp or sin, those all wait
for the first. In a short loop they belong to the next paths, and can start at once.
"""

from kolmoverify.fusion.functions import FunctionWriter
from kolmoverify.fusion.graph import BOOL, Node
from kolmoverify.fusion.program import Routine

STAGE_CYCLES = 45
MOST_STAGED = 160  # nodes: a larger routine has enough chains side by side
_CYCLES = {"fdiv": 13, "sqrt": 20, "fma": 4, "fmul": 3, "fadd": 3, "fsub": 3, "rint": 3, "floor": 3}


def stages_of(routine: Routine) -> list[int]:
    """The loop of each node. Each goes as late as it can, so that few values have to wait."""
    nodes, ready = routine.nodes, _finishing_cycles(routine)
    longest = max(ready, default=0)
    count = round(longest / STAGE_CYCLES)
    if count < 2 or len(nodes) > MOST_STAGED or routine.has_loops:
        return [0] * len(nodes)
    stages = [count - 1] * len(nodes)
    for position in reversed(range(len(nodes))):
        starts_in = min(stages[position], (ready[position] - 1) * count // longest)
        for operand in nodes[position].operands:
            stages[operand] = min(stages[operand], max(0, starts_in))
    return stages


def _finishing_cycles(routine: Routine) -> list[int]:
    """For each node, about when it is ready if only its operands hold it up."""
    ready: list[int] = []
    for node in routine.nodes:
        own = _CYCLES.get(node.detail if node.operation == "intrinsic" else node.operation, 1)
        after = max([ready[operand] for operand in node.operands], default=0)
        is_shared = not after and node.operation not in ("input", "path")
        ready.append(0 if is_shared else after + own)
    return ready


class StagedWriter(FunctionWriter):
    """A value that a later loop needs waits in a row on the stack. The last loop has the stores."""

    def __init__(self, routine: Routine, lanes: int, tile: int) -> None:
        super().__init__(routine, lanes, tile)
        self._stage_of, self._stage = stages_of(routine), 0

    def write_body(self) -> None:
        self.write_shared()
        while self._stage < max(self._stage_of):
            with self.each_vector():
                for position in self._needed_later():
                    kind, row = self.routine.nodes[position].kind, f"waiting{position}"
                    self.code.at_entry.append(
                        f"%buffer{row} = alloca [{self.tile} x {kind}], align 64"
                    )
                    self.store(self.vector(position), self.pointer(row, 0, kind), kind)
            self._stage += 1
        with self.each_vector():
            self.write_items([*(store.node for store in self.routine.stores), *self.routine.stores])

    def _waits(self, position: int, node: Node) -> bool:
        """An input is read again instead, and a comparison made again."""
        return position not in self.shared and node.operation != "input" and node.kind != BOOL

    def _needed_later(self) -> list[int]:
        nodes = self.routine.nodes
        wanted = {store.node for store in self.routine.stores}
        for position in reversed(range(len(nodes))):
            is_made_again = position in wanted and not self._waits(position, nodes[position])
            if self._stage_of[position] > self._stage or is_made_again:
                wanted.update(nodes[position].operands)
        return [
            p
            for p in sorted(wanted)
            if self._stage_of[p] == self._stage and self._waits(p, nodes[p])
        ]

    def write_node(self, position: int, node: Node) -> str:
        if self._stage_of[position] < self._stage and self._waits(position, node):
            return self.load(self.pointer(f"waiting{position}", 0, node.kind), node.kind)
        return super().write_node(position, node)

"""Reads the text of a compiled program, whose instructions stand in the order in which they run."""

import dataclasses
import re
from collections.abc import Iterator

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
# The opcode is the first word before a round bracket. In a shape, no word precedes one.
_INSTRUCTION = re.compile(
    r"^\s+(?:ROOT )?%(\S+) = .*? ([a-z][a-z0-9-]*)\(([^)\n]*)\)(.*)", re.MULTILINE
)
_CALLEES = re.compile(r"\b(?:calls|to_apply|body|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_NAME = re.compile(r"%([\w.-]+)")


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    opcode: str
    operands: list[str]
    callees: list[str]
    target: str  # Of a custom call.
    scope: str  # JAX's name stack.


class Module:
    def __init__(self, text: str) -> None:
        found = _COMPUTATION.findall(text)
        self.entry = next(name for is_entry, name, _ in found if is_entry)
        self.computations = {
            name: [_instruction(*fields) for fields in _INSTRUCTION.findall(body)]
            for _, name, body in found
        }

    def within(self, instruction: Instruction) -> Iterator[Instruction]:
        """The instruction, and all that it calls."""
        yield instruction
        for callee in instruction.callees:
            for inner in self.computations[callee]:
                yield from self.within(inner)


def _instruction(name: str, opcode: str, operands: str, attributes: str) -> Instruction:
    def quoted(key: str) -> str:
        match = re.search(rf'\b{key}="([^"]*)"', attributes)
        return match[1] if match else ""

    callees = _NAME.findall(" ".join(_CALLEES.findall(attributes)))
    target, scope = quoted("custom_call_target"), quoted("op_name")
    return Instruction(name, opcode, _NAME.findall(operands), callees, target, scope)

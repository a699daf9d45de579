"""A check of Hopper's machine code, for a fault of ptxas that no other test without a GPU sees.

A product finds its tiles in shared memory through descriptors, in the registers that a warp
shares. When both arms of a branch compute the same descriptor, ptxas can leave that out of one.
"""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

INSTRUCTION = re.compile(r"\s*/\*(\w+)\*/\s+(@\S+ )?\s*(\S+)\s*(.*?)\s*;")
LABEL = r"\.L_x_\d+"


class Instruction(NamedTuple):
    address: str
    condition: str | None
    op: str
    operands: str

    @property
    def falls_through(self):
        jumps = self.op == "BRA" and "," not in self.operands
        return self.condition or not (jumps or self.op.startswith(("EXIT", "BRX", "RET")))

    @property
    def written(self):
        found = re.match(r"(?:U?P\w+, )?UR(\d+)\b", self.operands)
        if not found or self.op.startswith(("BR", "ISETP", "UISETP")):
            return range(0)
        return range(int(found[1]), int(found[1]) + (2 if re.search("64|WIDE", self.op) else 1))

    @property
    def descriptors(self):
        """The registers of a product's two descriptors, or of its right side's alone."""
        found = re.search(r"gdesc\[UR(\d+)", self.operands)
        if not found:
            return range(0)
        both = self.operands.split(", ")[1].startswith("gdesc")
        return range(int(found[1]) + (0 if both else 2), int(found[1]) + 4)


def disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name]
        return subprocess.check_output(command, text=True)


def parse(listing):
    """The instructions, and for each the places of those that can run just before it."""
    code, labels = [], {}
    for line in listing.splitlines():
        if found := re.match(LABEL, line):
            labels[found[0]] = len(code)
        elif found := INSTRUCTION.match(line):
            code.append(Instruction(*found.groups()))
    before = [[n - 1] if n and code[n - 1].falls_through else [] for n in range(len(code))]
    for place, instruction in enumerate(code):
        if instruction.op.startswith(("BRA", "BRX", "CALL")):
            for label in re.findall(LABEL, instruction.operands):
                before[labels[label]].append(place)
    return code, before


def unsettled_descriptors(listing):
    """The addresses of the products whose descriptors depend on the path that led to them."""
    code, before = parse(listing)
    written = [instruction.written for instruction in code]

    def writers(place, register):
        """The last writes on each path to `place`. None stands for a path without one."""
        found, seen, waiting = set(), set(), list(before[place])
        while waiting:
            if (at := waiting.pop()) not in seen:
                seen.add(at)
                if register in written[at]:
                    found.add(at)
                elif at == 0:
                    found.add(None)
                else:
                    waiting += before[at]
        return found

    def settled(place, register):
        found = writers(place, register)
        if None in found:
            return False
        # R2UR brings back a value that was put aside for want of registers.
        if len({(code[at].op, code[at].operands) for at in found if code[at].op != "R2UR"}) > 1:
            return False
        # A slice's descriptor is a copy of its tile's, plus a constant.
        return all(
            settled(at, int(source) + written[at].index(register))
            for at in found
            if code[at].op.startswith(("UMOV", "UIADD3"))
            for source in re.findall(r"UR(\d+)", code[at].operands)[1:]
        )

    return [
        instruction.address
        for place, instruction in enumerate(code)
        if not all(settled(place, register) for register in instruction.descriptors)
    ]

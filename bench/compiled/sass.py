"""Reads machine code, and estimates how many of its instructions a launch runs.

ptxas notes the line of PTX that each instruction came from, and the mock GPU counts how often
each line runs. A block of machine code is taken to run as often as the median of its lines.
"""

import re
import statistics
import subprocess
import tempfile
from dataclasses import dataclass, field

_PRODUCT = re.compile(r"[HD]G?MMA")
_SPECIAL = re.compile(r"MUFU")  # logarithms, exponentials, divisions and roots
_DENSITY = re.compile(r"MUFU\.(EX2|LG2)")


@dataclass
class Block:
    label: str = ""
    opcodes: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    target: str | None = None  # of the branch that ends it

    def runs(self, counts: list[int]) -> int:
        known = [counts[line] for line in self.lines if 0 < line < len(counts)]
        return statistics.median_low(known or [0])

    def around_products(self) -> "Block":
        """Without a product's loop that ptxas has unrolled into this block."""
        found = [index for index, op in enumerate(self.opcodes) if _PRODUCT.search(op)]
        if not found or _DENSITY.search(" ".join(self.opcodes[found[0] : found[-1]])):
            return self
        before, after = slice(found[0]), slice(found[-1] + 1, None)
        opcodes = self.opcodes[before] + self.opcodes[after]
        return Block(self.label, opcodes, self.lines[before] + self.lines[after])


def _dump(tool: str, cubin: bytes, *flags: str) -> str:
    from triton import knobs  # its package has both tools, and a CUDA toolkit may lack them

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [getattr(knobs.nvidia, tool).path, *flags, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def spilled_bytes(cubin: bytes) -> int:
    """A thread's stack, which is where spills go."""
    return max(map(int, re.findall(r"STACK:(\d+)", _dump("cuobjdump", cubin, "-res-usage"))))


def disassemble(cubin: bytes) -> str:
    return _dump("nvdisasm", cubin, "--print-code", "--print-line-info-ptx")


def blocks(listing: str) -> list[Block]:
    found, line = [Block()], 0
    for text in listing.splitlines():
        if match := re.search(r"//## File .*, line (\d+)", text):
            line = int(match[1])
        elif match := re.match(r"(\S+):$", text):
            found.append(Block(match[1]))
        elif match := re.match(r"\s+/\*\w+\*/\s+(?:@\S+ )?([A-Z][\w.]*)", text):
            found[-1].opcodes.append(match[1])
            found[-1].lines.append(line)
            if match[1].startswith(("BRA", "EXIT", "RET")):
                found[-1].target = next(iter(re.findall(r"`\((\S+)\)", text)), None)
                found.append(Block())
    return found


def _product_loops(code: list[Block]) -> set[int]:
    """The loops that use the tensor cores and do not evaluate the density."""
    starts, inside = {block.label: index for index, block in enumerate(code)}, set[int]()
    for last, block in enumerate(code):
        first = starts[block.target] if block.target else len(code)
        opcodes = " ".join(op for part in code[first : last + 1] for op in part.opcodes)
        if _PRODUCT.search(opcodes) and not _DENSITY.search(opcodes):
            inside.update(range(first, last + 1))
    return inside


def instructions(code: list[Block], counts: list[int]) -> tuple[int, int]:
    """Those that warps run outside the product's loop, and in all."""
    outside = total = 0
    looped = _product_loops(code)
    for index, block in enumerate(code):
        around = Block() if index in looped else block.around_products()
        runs = (around if around.opcodes else block).runs(counts)
        outside += len(around.opcodes) * runs
        total += len(block.opcodes) * runs
    return outside, total


def special_functions(code: list[Block], counts: list[int]) -> int:
    return sum(len(_SPECIAL.findall(" ".join(b.opcodes))) * b.runs(counts) for b in code)

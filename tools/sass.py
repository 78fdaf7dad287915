"""Reads the machine code (SASS) of a CUDA library: its kernels, their resources and their loops."""

import importlib.util
import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

_ARCHITECTURE = re.compile(r"arch = sm_(\d+)")
_FUNCTION = re.compile(r"\s*Function ([^\s:]+)")
_RESOURCES = re.compile(r"\s*REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)")
_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]+)\*/\s+(@\S+ )?([\w.]+)([^;]*);")
_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
_LOADS = {"LDG": "global", "LDGSTS": "global", "LDS": "shared", "LDSM": "shared", "LD": "generic"}
_GLOBAL_ACCESSES = {"LDG", "LDGSTS", "LD", "STG", "ST", "ATOMG", "ATOM", "REDG", "RED"}
SPACES = ("global", "shared", "generic")  # a generic address may be of either memory
WARP, INSTRUCTION_BYTES = 32, 16


class Instruction(NamedTuple):
    address: int
    predicate: str
    opcode: str
    modifiers: list[str]
    operands: str

    @property
    def on_tensor_cores(self) -> bool:
        return self.opcode.endswith("MMA")

    @property
    def loads_from(self) -> str | None:
        """One of `SPACES`, if it is a load. `@!PT` never runs: the assembler pads with it."""
        return None if self.predicate == "@!PT" else _LOADS.get(self.opcode)

    @property
    def bytes_per_thread(self) -> int:
        if self.opcode == "LDSM":
            return 4 * (int(self.modifiers[-1]) if self.modifiers[-1] in ("2", "4") else 1)
        return next((_BYTES[m] for m in self.modifiers if m in _BYTES), 4)


class Loop(NamedTuple):
    """As indices into a kernel's code."""

    head: int
    ends: list[int]  # the jumps back to the head
    body: set[int]


@dataclass
class Kernel:
    name: str  # mangled
    architecture: int  # 90 for sm_90
    registers: int = 0
    shared_bytes: int = 0  # static
    local_bytes: int = 0
    code: list[Instruction] = field(default_factory=list)

    def uses_local_memory(self) -> bool:
        """A miscompiled store may go there although the kernel has reserved none."""
        return self.local_bytes > 0 or any(i.opcode in ("LDL", "STL") for i in self.code)

    def overtakes_previous_kernel(self, fetches_ahead: bool = False) -> bool:
        """Whether it waits for the previous kernel (ACQBULK), yet may touch global memory first.

        Args:
            fetches_ahead: It loads constants before it waits. Then only loads that the compiler
                takes for constant count, since it is free to move those above the wait.
        """
        waits = [i for i, own in enumerate(self.code) if own.opcode == "ACQBULK"]
        if not waits:
            return False
        if any(own.opcode == "LDG" and "CONSTANT" in own.modifiers for own in self.code):
            return True
        ahead = (self.code[i] for i in _reached([0], self.successors, *waits))
        return not fetches_ahead and any(own.opcode in _GLOBAL_ACCESSES for own in ahead)

    @cached_property
    def successors(self) -> list[list[int]]:
        """What may run after each instruction, as indices into `code`."""
        places = {instruction.address: index for index, instruction in enumerate(self.code)}
        after: list[list[int]] = [[] for _ in self.code]
        for index, own in enumerate(self.code):
            conditional = own.predicate or "," in own.operands
            goes_on = conditional or own.opcode not in ("BRA", "EXIT", "RET")
            if goes_on and index + 1 < len(self.code):
                after[index].append(index + 1)
            if own.opcode == "BRA":
                after[index].append(places[int(own.operands.rpartition("0x")[2], 16)])
        return after

    def loops(self) -> list[Loop]:
        """The natural loops."""
        before: list[list[int]] = [[] for _ in self.code]
        for index, targets in enumerate(self.successors):
            for target in targets:
                before[target].append(index)
        loops = []
        for head, sources in enumerate(before):
            if jumps := [index for index in sources if index > head]:
                # Code that was moved out of line jumps back too, but is reached without the head.
                outside = _reached([0], self.successors, head)
                if ends := [index for index in jumps if index not in outside]:
                    loops.append(Loop(head, ends, {head, *_reached(ends, before, head)}))
        return loops

    def main_loop(self) -> Loop | None:
        """An innermost loop with tensor-core instructions and global loads, or else with either.

        Of several, it is the one with most of the former, and then the longest.
        """
        products = {i for i, own in enumerate(self.code) if own.on_tensor_cores}
        loads = {i for i, own in enumerate(self.code) if own.loads_from == "global"}
        loops = self.loops()
        for needs in ((products, loads), (products,), (loads,)):
            fit = [loop for loop in loops if all(loop.body & need for need in needs)]
            if innermost := [a for a in fit if not any(b.body < a.body for b in fit)]:
                return max(innermost, key=lambda loop: (len(loop.body & products), len(loop.body)))
        return None

    def fast_path(self, loop: Loop) -> list[Instruction]:
        """The shortest turn that has the most tensor-core instructions and 16-byte loads.

        So it leaves out arms for ragged edges. Loads from shared memory rank above global ones, so
        it follows copies through their pipeline. It passes through an inner loop at most once.
        """
        code = {i: self.code[i] for i in loop.body}
        widths = {i: own.bytes_per_thread for i, own in code.items() if own.loads_from == "global"}
        # Without 16-byte loads there is no fast arm to prefer, and all bytes count.
        gains = {i: n for i, n in widths.items() if n == 16} or widths
        staged = {
            i for i, own in code.items() if (own.loads_from, own.bytes_per_thread) == ("shared", 16)
        }
        order = _topological(loop.head, self.successors, loop.body)
        rank = {index: place for place, index in enumerate(order)}
        best: dict[int, tuple[tuple[int, ...], int | None]] = {loop.head: ((0, 0, 0, 0), None)}
        for index in order:
            gain = (code[index].on_tensor_cores, index in staged, gains.get(index, 0), -1)
            score = tuple(a + b for a, b in zip(best[index][0], gain, strict=True))
            for target in self.successors[index]:
                if rank.get(target, -1) > rank[index] and (
                    target not in best or score > best[target][0]
                ):
                    best[target] = (score, index)
        path, last = [], max(loop.ends, key=lambda end: best[end][0])
        while last is not None:
            path.append(self.code[last])
            last = best[last][1]
        return path[::-1]


def _topological(start: int, edges: list[list[int]], within: set[int]) -> list[int]:
    """Reverse postorder, in which only the edges that close a loop point backwards."""
    finished, seen, stack = [], {start}, [start]
    while stack:
        if fresh := [index for index in edges[stack[-1]] if index in within and index not in seen]:
            seen.add(fresh[0])
            stack.append(fresh[0])
        else:
            finished.append(stack.pop())
    return finished[::-1]


def _reached(starts: list[int], edges: list[list[int]], *barred: int) -> set[int]:
    seen, left = set(), list(starts)
    while left:
        if (index := left.pop()) not in barred and index not in seen:
            seen.add(index)
            left += edges[index]
    return seen


def _run(tool: str, *arguments: str | Path, folder: Path | None = None) -> list[str]:
    """cuobjdump and nvdisasm come with a whole toolkit, and with triton's wheel."""
    folders = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    if (triton := importlib.util.find_spec("triton")) and triton.origin:
        folders.append(str(Path(triton.origin).parent / "backends/nvidia/bin"))
    if not (program := shutil.which(tool, path=os.pathsep.join(folders))):
        raise OSError(f"{tool} is not on PATH, in CUDA_HOME or in triton's wheel")
    done = subprocess.run([program, *arguments], cwd=folder, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise OSError(f"{tool} could not read {arguments[-1]}")
    return done.stdout.splitlines()


def _functions(cubin: bytes) -> Iterator[tuple[str, bytes]]:
    """A cubin is a 64-bit ELF file, with each function's code in a section `.text.NAME`."""
    table, entry_bytes, count, names = struct.unpack_from("<40xQ10xHHH", cubin)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + i * entry_bytes) for i in range(count)]
    for name_offset, start, size in sections:
        first = sections[names][1] + name_offset
        name = cubin[first : cubin.index(0, first)].decode()
        if name.startswith(".text."):
            yield name.removeprefix(".text."), cubin[start : start + size]


def _disassemble(folder: Path, architecture: int) -> Iterator[tuple[str, list[Instruction]]]:
    """All cubins' code goes through one nvdisasm, which takes longer to start than to read one."""
    cubins = sorted(folder.glob(f"*.sm_{architecture}.cubin"))
    functions = dict(own for cubin in cubins for own in _functions(cubin.read_bytes()))
    (folder / "code").write_bytes(b"".join(functions.values()))
    listed = []
    for line in _run("nvdisasm", f"--binary=SM{architecture}", "--no-dataflow", folder / "code"):
        if found := _INSTRUCTION.match(line):
            opcode, *modifiers = found[3].split(".")
            address, predicate = int(found[1], 16), (found[2] or "").strip()
            listed.append(Instruction(address, predicate, opcode, modifiers, found[4].strip()))
    if len(listed) * INSTRUCTION_BYTES != sum(map(len, functions.values())):
        raise ValueError(f"nvdisasm's listing for sm_{architecture} was not understood")
    rest = iter(listed)
    for name, code in functions.items():
        yield name, list(islice(rest, len(code) // INSTRUCTION_BYTES))


def read(library: Path, only: int | None = None) -> list[Kernel]:
    """Every kernel, for each architecture that the library has machine code for, or `only` one."""
    chosen = [f"--gpu-architecture=sm_{only}"] if only else []
    kernels: dict[tuple[str, int], Kernel] = {}
    for line in _run("cuobjdump", *chosen, "--dump-resource-usage", library):
        if found := _ARCHITECTURE.match(line):
            architecture = int(found[1])
        elif found := _FUNCTION.match(line):
            kernel = kernels[found[1], architecture] = Kernel(found[1], architecture)
        elif found := _RESOURCES.match(line):
            kernel.registers, stack, kernel.shared_bytes, local = map(int, found.groups())
            kernel.local_bytes = stack + local
    with tempfile.TemporaryDirectory() as folder:
        _run("cuobjdump", "--extract-elf=all", library.absolute(), folder=Path(folder))
        for architecture in {kernel.architecture for kernel in kernels.values()}:
            for name, code in _disassemble(Path(folder), architecture):
                kernels[name, architecture].code = code
    for kernel in kernels.values():
        if not (kernel.code and kernel.registers):
            raise ValueError(f"cuobjdump's listing of {kernel.name} was not understood")
    return list(kernels.values())


def readable(name: str) -> str:
    """A kernel's name and template arguments, without namespaces and parameters."""
    plain = subprocess.check_output(["c++filt", "--no-params", name], text=True).strip()
    return re.sub(r"\(anonymous namespace\)::|\w+::|__nv_|__| (?=>)", "", plain)

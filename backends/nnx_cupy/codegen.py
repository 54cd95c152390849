"""Writes a CUDA module: the prelude, a device function for each kernel, and the entry points."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources

from nnx.compiler.loops import Kernel
from nnx.compiler.ownership import touches
from nnx.compiler.plan import Action, Call, Loop, Ref, calls_in
from nnx_cupy.chains import Member
from nnx_cupy.kernels import braces, device_function, pointer_type
from nnx_cupy.launches import Launch, argument_for
from nnx_cupy.limits import THREADS
from nnx_cupy.tiling import ProductTile, tile

OPTIONS = ("--std=c++17", "--fmad=false")
"""If NVRTC fused multiplies and adds as it liked, two copies of one expression could differ."""

ENTRY_POINT = 'extern "C" __global__ void __launch_bounds__(THREADS,2)'
"""The 2 allows 128 registers. Left to choose, ptxas saves some by making fewer loads at a time."""

STAGE_BARRIER = "__syncthreads();  // the block's rows are ready for the next kernel"
ROLLED = "#pragma unroll 1"


def module_source(launches: Sequence[Launch]) -> tuple[str, dict[Launch, str]]:
    """The source, and the name of each launch's entry point. Launches that are alike share one."""
    kernels = dict.fromkeys(call.kernel for launch in launches for call in _calls(launch))
    functions = {kernel: f"part{i}" for i, kernel in enumerate(kernels)}
    parts = [f"#define THREADS {THREADS}\n"]
    if any(value.dtype == "float16" for kernel in kernels for value in kernel.values):
        parts.append("#include <cuda_fp16.h>\n")
    parts.append((resources.files("nnx_cupy") / "prelude.cuh").read_text())
    parts += [device_function(kernel, name) for kernel, name in functions.items()]

    definitions = {launch: _entry_point(launch, functions) for launch in launches}
    names = {text: f"launch{i}" for i, text in enumerate(dict.fromkeys(definitions.values()))}
    parts += [f"{ENTRY_POINT} {name}{text}" for text, name in names.items()]
    return "\n".join(parts), {launch: names[text] for launch, text in definitions.items()}


def _calls(launch: Launch) -> Iterator[Call]:
    return calls_in([action for member in launch.members for action in member.actions])


def _entry_point(launch: Launch, functions: Mapping[Kernel, str]) -> str:
    """The parameters and the body. Each member takes the next range of blocks."""
    written = {t.ref.buffer for call in _calls(launch) for t in touches(call) if t.writes}
    parameters = [
        f"{pointer_type(ref.buffer.dtype, ref.buffer in written)} p{i}"
        for i, ref in enumerate(launch.refs)
    ]
    lines = []
    if nbytes := max(member.shared_bytes for member in launch.members):
        lines.append(f"static __shared__ uint64 words[{(nbytes + 7) // 8}];")
        lines.append("char* const shared = reinterpret_cast<char*>(words);")
    first = 0
    for member in launch.members:
        end = first + member.blocks
        body = [f"const uint32 block = blockIdx.x - {first};"]
        body += _MemberWriter(launch, member, functions).lines(member.actions, launch.depth)
        lines += braces(f"{'else if' if first else 'if'} (blockIdx.x < {end})", body)
        first = end
    return "\n".join(braces(f"({', '.join(parameters)})", lines)) + "\n"


class _MemberWriter:
    def __init__(self, launch: Launch, member: Member, functions: Mapping[Kernel, str]) -> None:
        self._launch, self._shared, self._functions = launch, member.shared, functions

    def lines(self, actions: Iterable[Action], depth: int) -> Iterator[str]:
        for action in actions:
            if isinstance(action, Loop):
                head = f"for (int64 pass{depth} = 0; pass{depth} < {action.length}; pass{depth}++)"
                yield ROLLED
                yield from braces(head, self.lines(action.body, depth + 1))
            else:
                assert isinstance(action, Call)
                yield from self._call(action)

    def _call(self, call: Call) -> list[str]:
        name, tiling = self._functions[call.kernel], tile(call.kernel)
        arguments = ", ".join(map(self._pointer, call.refs))
        if isinstance(tiling, ProductTile):
            arguments = f"shared + {self._shared.nbytes}, {arguments}"
        if not call.kernel.block_axes:
            return [f"{name}(0, block, {arguments});"]
        if tiling.tiles == 1:
            return [f"{name}(block, 0, {arguments});", STAGE_BARRIER]
        each_tile = f"for (uint32 tile = 0; tile < {tiling.tiles}; tile++)"
        return [ROLLED, f"{each_tile} {name}(block, tile, {arguments});", STAGE_BARRIER]

    def _pointer(self, ref: Ref) -> str:
        start = argument_for(ref, self._launch.depth)
        if ref.buffer in self._shared.offsets:
            ctype = pointer_type(ref.buffer.dtype, written=True)
            terms = [f"reinterpret_cast<{ctype}>(shared + {self._shared.offsets[ref.buffer]})"]
            if ref.offset:
                terms.append(str(ref.offset))
        else:
            terms = [f"p{self._launch.refs.index(start)}"]
        moves = [move for move in ref.moves if move not in start.moves]
        return " + ".join(terms + [f"{stride} * pass{depth}" for depth, stride in moves])

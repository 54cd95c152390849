"""Removes the copy that follows a library's product, by having the library write to its target.

A generated kernel needs no such pass, since the copy is fused into it.
"""

import math
from collections.abc import Collection, Iterable

from nnx.compiler.indexing import row_major
from nnx.compiler.loops import Access, Store, Value
from nnx.compiler.plan import Action, Buffer, Call


def without_copies_of_products(actions: list[Action], lasting: Collection[Buffer]) -> list[Action]:
    """`lasting` are the buffers that are used beyond these actions."""
    for copy in [action for action in actions if _is_whole_copy(action)]:
        source, target = copy.refs
        start = next(i for i, action in enumerate(actions) if _uses([action], source.buffer))
        end = next(i for i, action in enumerate(actions) if action is copy)
        product, others = actions[start], actions[start + 1 : end] + actions[end + 1 :]
        if not (isinstance(product, Call) and product.kernel.library):
            continue
        only_copied = source.buffer not in lasting and not _uses(others, source.buffer)
        is_result = product.refs[product.kernel.stores[0].access.arg] == source
        if is_result and only_copied and not _uses(actions[start:end], target.buffer):
            refs = tuple(target if ref == source else ref for ref in product.refs)
            actions = [*actions[:start], Call(product.kernel, refs), *others]
    return actions


def _uses(actions: Iterable[Action], buffer: Buffer) -> bool:
    return any(ref.buffer is buffer for action in actions for ref in action.refs)


def _is_whole_copy(action: Action) -> bool:
    if not isinstance(action, Call):
        return False
    kernel, in_order = action.kernel, row_major(action.kernel.shape)
    return (
        kernel.values == (Value("load", kernel.dtypes[0], access=Access(0, 0, in_order)),)
        and kernel.stores == (Store(Access(1, 0, in_order), 0),)
        and math.prod(kernel.shape) == math.prod(action.refs[0].buffer.shape)
    )

"""The tracing namespace: an `xp` whose functions record graph nodes."""

from typing import Any

import numpy as np

from nnx.arrays import DTYPES
from nnx.compiler.namespace.creation import *  # noqa: F403
from nnx.compiler.namespace.elementwise import *  # noqa: F403
from nnx.compiler.namespace.indexing import *  # noqa: F403
from nnx.compiler.namespace.manipulation import *  # noqa: F403
from nnx.compiler.namespace.primitives import *  # noqa: F403
from nnx.compiler.namespace.reductions import *  # noqa: F403
from nnx.compiler.namespace.sorting import *  # noqa: F403
from nnx.compiler.traced import EAGER_REMEDY
from nnx.errors import TraceError

_AS_IN_NUMPY = (*DTYPES, "e", "inf", "nan", "newaxis", "pi", "isdtype", "broadcast_shapes")


class UnsupportedFunction(TraceError, AttributeError):
    """Also an AttributeError, so that `hasattr(xp, name)` works."""


def __getattr__(name: str) -> Any:
    if name in _AS_IN_NUMPY:
        return getattr(np, name)
    raise UnsupportedFunction(
        f"xp.{name} cannot be compiled; write it with other functions of xp, {EAGER_REMEDY}"
    )

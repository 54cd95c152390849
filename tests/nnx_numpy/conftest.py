import pytest

from nnx_numpy.program import compile_graph
from nnx_numpy.target import OLDER_X86, current_target


@pytest.fixture(params=["", *OLDER_X86], ids=lambda name: name or "host")
def every_cpu(request, monkeypatch):
    monkeypatch.delenv("NNX_CPU", raising=False)
    host = current_target()
    if request.param and not (host.is_x86 and OLDER_X86[request.param][1] <= host.vector_bytes):
        pytest.skip(f"this machine cannot run {request.param} code")
    monkeypatch.setenv("NNX_CPU", request.param)


@pytest.fixture
def eager_threads(monkeypatch):
    """Share out even the smallest kernels, so that small tests reach the threaded code."""
    monkeypatch.setattr("nnx_numpy.sharing.BARRIER_CYCLES", 0)
    monkeypatch.setattr("nnx_numpy.sharing.SHARE_CYCLES", 0)
    monkeypatch.setattr("nnx_numpy.sharing.REMOTE_CYCLES_PER_BYTE", 0)
    monkeypatch.setattr("nnx_numpy.sharing.CYCLES_PER_THREAD", 0.01)
    for module in ("sharing", "dispatch"):
        monkeypatch.setattr(f"nnx_numpy.{module}.THREADED_CALL_CYCLES", 0)
    compile_graph.cache_clear()
    yield
    compile_graph.cache_clear()

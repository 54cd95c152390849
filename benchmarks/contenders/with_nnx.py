"""nnx through its public interfaces: compiled, eager (`compile=False`), or on several ranks.

In a GPU case, the form `unfused` turns row-block fusion off, and `cpu` runs on the CPU backend.
"""

import importlib

import nnx
from benchmarks.cases import CLIP_NORM, LEARNING_RATE, PROMPT_LENGTH, Case, Job
from benchmarks.contenders import CHECKPOINT, saved
from benchmarks.data import Data
from nnx.backend import Backend, find_backend


def backend_of(case: Case, form: str) -> Backend:
    if form == "cpu":
        return find_backend("numpy")
    options = {"precision": case.precision} if case.on_gpu else {}
    backend = find_backend(case.backend, **options)
    if form == "unfused":
        backend.fuses_rows = False
    return backend


def built(case: Case, data: Data, form: str = "", backend: Backend | None = None) -> "nnx.Model":
    clipping = {"clip_norm": CLIP_NORM} if case.feature == "clipping" else {}
    model = nnx.Model(
        [getattr(nnx, kind)(*arguments) for kind, *arguments in case.network.layers],
        loss=nnx.MeanSquaredError() if case.network.regression else nnx.CrossEntropy(),
        optimizer=nnx.Adam(LEARNING_RATE, **clipping),
        backend=backend or backend_of(case, form),
        dtype=case.dtype,
        seed=0,
        compile=form != "eager",
        input_shape=case.network.input_shape,
        comm=importlib.import_module("mpi4py.MPI").COMM_WORLD if form == "ranks" else None,
    )
    start = {f"{i}.{k}": v for i, layer in enumerate(data.weights) for k, v in layer.items()}
    model.set_weights(start, partial=True)  # running statistics stay as they are
    return model


def fit(case: Case, data: Data, form: str) -> Job:
    model = built(case, data, form)
    x, y = map(model.backend.asarray, (data.x, data.y))  # the peers' data is on the device too
    options = {"sample_weight": data.sample_weight, "validation_data": data.held_out}
    return Job(
        lambda: model.fit(x, y, epochs=1, batch_size=case.batch, progress=False, **options),
        read=lambda history: history["loss"][-1],
    )


def train_step(case: Case, data: Data, form: str) -> Job:
    model = built(case, data, form)
    return Job(lambda: model.train_step(data.x, data.y))


def predict(case: Case, data: Data, form: str) -> Job:
    model = built(case, data, form)
    return Job(lambda: model.predict(data.x))


def evaluate(case: Case, data: Data, form: str) -> Job:
    model = built(case, data, form)
    return Job(lambda: model.evaluate(data.x, data.y)["loss"])


def predictor(case: Case, data: Data, form: str) -> Job:
    call = built(case, data, form).predictor()
    x = data.x[0] if case.batch == 1 else data.x
    return Job(lambda: call(x))


def jacobian(case: Case, data: Data, form: str) -> Job:
    model = built(case, data, form)
    return Job(lambda: model.jacobian(data.x))


def generate(case: Case, data: Data, form: str) -> Job:
    model, prompt = built(case, data, form), data.x[: case.batch, :PROMPT_LENGTH]
    return Job(
        lambda: model.generate(prompt, case.steps, temperature=0),
        read=lambda ids: ids[:, -case.steps :],
    )


def save(case: Case, data: Data, form: str) -> Job:
    model = built(case, data, form)
    model.train_step(data.x, data.y)
    return Job(lambda: model.save(CHECKPOINT), read=saved)


def load(case: Case, data: Data, form: str) -> Job:
    save(case, data, form).run()
    backend = backend_of(case, form)
    return Job(
        lambda: nnx.load(CHECKPOINT, backend=backend),
        read=lambda model: model.get_weights()["0.weight"],
    )


def estimator(case: Case, data: Data, form: str) -> Job:
    from benchmarks.contenders import with_sklearn

    job = getattr(with_sklearn, case.interface)
    return job(case, data, form, importlib.import_module("nnx.sklearn"))


grid_search = estimator


def matmul(case: Case, data: Data, form: str) -> Job:
    backend = backend_of(case, form)
    a, b = backend.variable(data.x), backend.variable(data.y)
    job = Job(lambda: a @ b, read=backend.to_numpy, wait=lambda _: backend.synchronize())
    if form == "eager":
        return job
    program = backend.compile(
        lambda xp, state, inputs: ({}, (inputs["a"] @ inputs["b"],)),
        {},
        {"a": backend.spec(a), "b": backend.spec(b)},
    )
    if case.on_gpu and form != "cpu":
        # A graph holds addresses, so inputs that are not bound would be copied on each call.
        replay = program.bind({}, {"a": a, "b": b})
        return job._replace(run=lambda: replay()[0])
    run = program.bind({}, {})
    return job._replace(run=lambda: run(a, b)[0])

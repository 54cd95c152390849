"""A step of the user's own does the same on every target."""

import numpy as np

import nnx
from tests.contract.targets import on_every_target
from tests.steps import gan
from tests.training.support import assert_same_weights


@on_every_target
def test_a_gan_agrees_with_numpy_and_stays_on_the_device(target):
    real = gan.REAL[0].astype("float32")
    expected = gan.models(nnx.Dropout(0.2), compile=False)
    first, second = (gan.step(*expected, real, strength) for strength in (1.0, 2.0))
    with target.open("float32") as backend:
        models = gan.models(nnx.Dropout(0.2), backend=backend, compile=target.compiled)
        from_host = gan.step(*models, real, 1.0)
        assert type(from_host["noise"]) is np.ndarray
        np.testing.assert_allclose(from_host["losses"], first["losses"], atol=1e-5)

        on_device = backend.asarray(real)
        from_device = gan.step(*models, on_device, 2.0)
        assert type(from_device["share"]) is type(on_device)
        np.testing.assert_array_equal(backend.to_numpy(from_device["share"]), second["share"])
        for model, other in zip(models, expected, strict=True):
            assert_same_weights(model, other, 1e-5)

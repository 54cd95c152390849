"""Neural networks written once against the Array API, and compiled for the CPU or a CUDA GPU."""

import importlib
from typing import TYPE_CHECKING, Any

from nnx.checkpoint.callback import Checkpoint
from nnx.checkpoint.description import register, register_built_in
from nnx.compiler.derivatives.functions import derivative, grad
from nnx.errors import (
    BackendError,
    CheckpointError,
    DivergenceError,
    InputError,
    NnxError,
    RankError,
    TraceError,
)
from nnx.kernels.slopes import stop_gradient
from nnx.layers.activations import (
    GELU,
    LeakyReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Step,
    Tanh,
)
from nnx.layers.base import Layer, Scope
from nnx.layers.containers import Parallel, Residual, Sequential, Shared
from nnx.layers.dense import Dense
from nnx.layers.dropout import Dropout, GaussianNoise
from nnx.layers.function import Lambda
from nnx.layers.initializers import Normal
from nnx.layers.part import Part
from nnx.layers.standardize import Standardize
from nnx.losses.base import Loss, LossFunction
from nnx.losses.classification import BinaryCrossEntropy, CrossEntropy
from nnx.model import Model, Predictor, Stream, export_onnx, load
from nnx.optim.base import Optimizer
from nnx.optim.optimizers import SGD, Adam, AdamW, RMSprop
from nnx.optim.penalties import L2
from nnx.optim.schedules import Cosine, StepDecay, Warmup
from nnx.training.callbacks import Callback
from nnx.training.history import History
from nnx.training.monitors import EarlyStopping, ReduceOnPlateau
from nnx.version import VERSION

if TYPE_CHECKING:
    from nnx import check
    from nnx.layers.attention import MultiHeadAttention, TransformerBlock
    from nnx.layers.augment import RandomFlip, RandomShift
    from nnx.layers.conv import Conv1D, Conv2D, ConvTranspose1D, ConvTranspose2D
    from nnx.layers.embedding import Embedding, PositionEmbedding, SinusoidalPositions
    from nnx.layers.norms import BatchNorm, GroupNorm, LayerNorm, RMSNorm
    from nnx.layers.pool import (
        AveragePool1D,
        AveragePool2D,
        GlobalAveragePool,
        GlobalMaxPool,
        MaxPool1D,
        MaxPool2D,
    )
    from nnx.layers.recurrent import GRU, LSTM, RNN, Bidirectional
    from nnx.layers.sequences import FirstStep, LastStep, Masking
    from nnx.layers.shapes import Flatten, Reshape
    from nnx.layers.upsample import Upsample1D, Upsample2D
    from nnx.losses.regression import (
        Gaussian,
        Huber,
        MeanAbsoluteError,
        MeanSquaredError,
        Poisson,
        Quantile,
    )
    from nnx.steps.function import jit

_LAZY_MODULES = (
    "nnx.losses.regression",
    "nnx.layers.norms",
    "nnx.layers.embedding",
    "nnx.layers.attention",
    "nnx.layers.recurrent",
    "nnx.layers.shapes",
    "nnx.layers.sequences",
    "nnx.layers.conv",
    "nnx.layers.pool",
    "nnx.layers.augment",
    "nnx.layers.upsample",
    "nnx.steps.function",
)
"""Imported when one of their names is first used, which saves a tenth of a cold start."""

__version__ = VERSION

__all__ = [
    "GELU",
    "GRU",
    "L2",
    "LSTM",
    "RNN",
    "SGD",
    "Adam",
    "AdamW",
    "AveragePool1D",
    "AveragePool2D",
    "BackendError",
    "BatchNorm",
    "Bidirectional",
    "BinaryCrossEntropy",
    "Callback",
    "Checkpoint",
    "CheckpointError",
    "Conv1D",
    "Conv2D",
    "ConvTranspose1D",
    "ConvTranspose2D",
    "Cosine",
    "CrossEntropy",
    "Dense",
    "DivergenceError",
    "Dropout",
    "EarlyStopping",
    "Embedding",
    "FirstStep",
    "Flatten",
    "Gaussian",
    "GaussianNoise",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "GroupNorm",
    "History",
    "Huber",
    "InputError",
    "Lambda",
    "LastStep",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "Loss",
    "LossFunction",
    "Masking",
    "MaxPool1D",
    "MaxPool2D",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "Model",
    "MultiHeadAttention",
    "NnxError",
    "Normal",
    "Optimizer",
    "Parallel",
    "Part",
    "Poisson",
    "PositionEmbedding",
    "Predictor",
    "Quantile",
    "RMSNorm",
    "RMSprop",
    "RandomFlip",
    "RandomShift",
    "RankError",
    "ReLU",
    "ReduceOnPlateau",
    "Reshape",
    "Residual",
    "Scope",
    "Sequential",
    "Shared",
    "SiLU",
    "Sigmoid",
    "SinusoidalPositions",
    "Softmax",
    "Softplus",
    "Standardize",
    "Step",
    "StepDecay",
    "Stream",
    "Tanh",
    "TraceError",
    "TransformerBlock",
    "Upsample1D",
    "Upsample2D",
    "Warmup",
    "check",
    "derivative",
    "export_onnx",
    "grad",
    "jit",
    "load",
    "register",
    "stop_gradient",
]


def __getattr__(name: str) -> Any:
    if name == "check":
        return importlib.import_module("nnx.check")
    if name in __all__:
        for module in map(importlib.import_module, _LAZY_MODULES):
            if hasattr(module, name):
                globals()[name] = value = getattr(module, name)
                return value
    raise AttributeError(f"module 'nnx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _saveable() -> list[Any]:
    names = [name for name in __all__ if name not in ("Scope", "check")]
    return [globals().get(name) or __getattr__(name) for name in names]


register_built_in(_saveable)

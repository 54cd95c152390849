"""Neural networks written once against the Array API, and compiled for the CPU or a CUDA GPU."""

from nnx import check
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
from nnx.layers.attention import MultiHeadAttention, TransformerBlock
from nnx.layers.augment import RandomFlip, RandomShift
from nnx.layers.base import Layer, Scope
from nnx.layers.containers import Parallel, Residual, Sequential, Shared
from nnx.layers.conv import Conv1D, Conv2D, ConvTranspose1D, ConvTranspose2D
from nnx.layers.dense import Dense
from nnx.layers.dropout import Dropout, GaussianNoise
from nnx.layers.embedding import Embedding, PositionEmbedding, SinusoidalPositions
from nnx.layers.function import Lambda
from nnx.layers.initializers import Normal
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
from nnx.layers.standardize import Standardize
from nnx.layers.upsample import Upsample1D, Upsample2D
from nnx.losses.base import Loss, LossFunction
from nnx.losses.classification import BinaryCrossEntropy, CrossEntropy
from nnx.losses.regression import (
    Gaussian,
    Huber,
    MeanAbsoluteError,
    MeanSquaredError,
    Poisson,
    Quantile,
)
from nnx.model import Model, Predictor, Stream, export_onnx, load
from nnx.optim.base import Optimizer
from nnx.optim.optimizers import SGD, Adam, AdamW, RMSprop
from nnx.optim.penalties import L2
from nnx.optim.schedules import Cosine, StepDecay, Warmup
from nnx.training.callbacks import Callback
from nnx.training.history import History
from nnx.training.monitors import EarlyStopping, ReduceOnPlateau
from nnx.version import VERSION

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
    "load",
    "register",
    "stop_gradient",
]

register_built_in(globals()[name] for name in __all__ if name != "Scope")

"""PyTorch's versions of the convolutional, recurrent and attention layers, as oracles for cases."""

import itertools
import math

import nnx
from tests.contract.harness import Case


def within(p, prefix):
    return {path.removeprefix(prefix): v for path, v in p.items() if path.startswith(prefix)}


def case(name, layers, x):
    """A case for a list of layers, whose oracle is their PyTorch versions in a row."""

    def oracle(torch, x, p):
        real = None
        for index, layer in enumerate(layers):
            if getattr(layer, "padding_id", None) is not None:
                real = x != layer.padding_id
            if isinstance(layer, nnx.Masking):
                real = (x != 0).any(-1)
                x = x * real[..., None]
            else:
                x = ORACLES[type(layer)](torch, layer, x, within(p, f"{index}."), real)
        return x

    return Case(name, nnx.Sequential(layers), x, oracle)


def channels_first(torch, x, padding, spans, stride, fill=0.0):
    pairs = padding
    if padding == "valid":
        pairs = []
    elif padding == "causal":
        pairs = [(spans[0] - 1, 0)]
    elif padding == "same":
        axes = zip(x.shape[1:-1], spans, stride, strict=True)
        totals = [max((math.ceil(n / s) - 1) * s + k - n, 0) for n, k, s in axes]
        pairs = [(math.floor(total / 2), math.ceil(total / 2)) for total in totals]
    return torch.nn.functional.pad(x.movedim(-1, 1), [*itertools.chain(*pairs[::-1])], value=fill)


def conv(torch, layer, x, p, real):
    spans = [(k - 1) * d + 1 for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
    x = channels_first(torch, x, layer.padding, spans, layer.stride)
    w = p["weight"].movedim((-1, -2), (0, 1)).contiguous()
    function = getattr(torch.nn.functional, f"conv{layer.axes}d")
    y = function(x, w, p.get("bias"), layer.stride, 0, layer.dilation, layer.groups)
    return y.movedim(1, -1)


def conv_transpose(torch, layer, x, p, real):
    """PyTorch's whole output, cropped or lengthened afterwards, as its padding is symmetric."""
    w = p["weight"].unflatten(-1, (layer.groups, -1)).movedim((-2, -3, -1), (0, 1, 2)).flatten(0, 1)
    function = getattr(torch.nn.functional, f"conv_transpose{layer.axes}d")
    y = function(
        x.movedim(-1, 1), w.contiguous(), None, layer.stride, 0, 0, layer.groups, layer.dilation
    )
    margins = []
    for axis, extra in enumerate(layer.output_padding):
        excess = y.shape[axis + 2] - x.shape[axis + 1] * layer.stride[axis]
        words = {"valid": (0, 0), "same": (max(excess, 0) // 2, excess - max(excess, 0) // 2)}
        before, after = words.get(layer.padding) or layer.padding[axis]
        y = torch.nn.functional.pad(y, [0, 0] * (layer.axes - 1 - axis) + [0, extra + 9])
        margins = [-before, -after - 9, *margins]
    return torch.nn.functional.pad(y, margins).movedim(1, -1) + p.get("bias", 0)


def upsample(torch, layer, x, p, real):
    mode = "bilinear" if (layer.mode, layer.axes) == ("linear", 2) else layer.mode
    size = [n * factor for n, factor in zip(x.shape[1:], layer.size, strict=False)]
    return torch.nn.functional.interpolate(x.movedim(-1, 1), size, mode=mode).movedim(1, -1)


def group_norm(torch, layer, x, p, real):
    def normalised(rows):
        y = torch.group_norm(rows.movedim(-1, 1).contiguous(), layer.groups, p["weight"], p["bias"])
        return y.movedim(1, -1)

    if real is None:
        return normalised(x)
    steps = [normalised(row[r][None])[0] for row, r in zip(x, real, strict=True) if r.any()]
    return torch.zeros_like(x).index_put((real,), torch.cat(steps))


def end_step(torch, layer, x, p, real):
    rows = x if real is None else map(torch.Tensor.__getitem__, x, real)
    index = 0 if isinstance(layer, nnx.FirstStep) else -1
    return torch.stack([row[index] if len(row) else row.sum(0) for row in rows])


def pool(torch, kind, layer, x, fill):
    x = channels_first(torch, x, layer.padding, layer.size, layer.stride, fill)
    function = getattr(torch.nn.functional, f"{kind}_pool{layer.axes}d")
    return function(x, layer.size, layer.stride).movedim(1, -1)


def max_pool(torch, layer, x, p, real):
    return pool(torch, "max", layer, x, -math.inf)


def average_pool(torch, layer, x, p, real):
    return pool(torch, "avg", layer, x, 0) / pool(torch, "avg", layer, torch.ones_like(x), 0)


def global_pool(torch, layer, x, p, real):
    rows = x.flatten(1, -2) if real is None else map(torch.Tensor.__getitem__, x, real)
    reduce = torch.amax if isinstance(layer, nnx.GlobalMaxPool) else torch.mean
    return torch.stack([reduce(row, 0) if len(row) else row.sum(0) for row in rows])


def recurrent(torch, layer, x, p, real):
    """Each row goes through PyTorch's module alone, with its padding cut out."""
    both = isinstance(layer, nnx.Bidirectional)
    layer = layer.layer if both else layer
    module = getattr(torch.nn, type(layer).__name__)(x.shape[-1], layer.units, bidirectional=both)
    weights = {}
    for prefix, suffix in [("0.", "_l0"), ("1.", "_l0_reverse")] if both else [("", "_l0")]:
        own = within(p, prefix)
        weights[f"weight_ih{suffix}"] = own["weight"].T
        weights[f"weight_hh{suffix}"] = own["recurrent_weight"].T
        weights[f"bias_ih{suffix}"] = own["bias"]
        weights[f"bias_hh{suffix}"] = own.get("recurrent_bias", torch.zeros_like(own["bias"]))

    def one_row(row, steps):
        steps = steps.flip(0) if layer.reverse else steps
        sequence = row.new_zeros(len(row), layer.units * (1 + both))
        if not len(steps):
            return sequence if layer.return_sequences else sequence[0]
        hs, last = torch.func.functional_call(module, weights, row[steps])
        last = last[0] if isinstance(last, tuple) else last
        return sequence.index_copy(0, steps, hs) if layer.return_sequences else last.flatten()

    real = torch.ones(x.shape[:2], dtype=bool) if real is None else real
    return torch.stack([one_row(row, r.nonzero()[:, 0]) for row, r in zip(x, real, strict=True)])


def attention_weights(torch, p):
    weights = {"out_proj.weight": p["output.weight"].T}
    parts = ("query", "key", "value")
    weights["in_proj_weight"] = torch.cat([p[f"{part}.weight"].T for part in parts])
    if "output.bias" in p:
        weights["in_proj_bias"] = torch.cat([p[f"{part}.bias"] for part in parts])
        weights["out_proj.bias"] = p["output.bias"]
    return weights


def forbidden(torch, layer, x, real):
    later = torch.ones(x.shape[1], x.shape[1], dtype=bool).triu(1)
    return later if layer.causal else None, None if real is None else ~real


def general_attention(torch, layer, x, p, real, context=None):
    """With grouped keys, rotary positions or a context. `real` is the mask of the keys."""
    width, source = x.shape[2] // layer.heads, x if context is None else context

    def project(name, values):
        return values @ p[f"{name}.weight"] + p.get(f"{name}.bias", 0)

    def turned(heads):
        rates = layer.rotary_base ** -(torch.arange(0, width, 2, dtype=x.dtype) / width)
        angles = places(torch, x, real)[..., None, :, None] * rates
        pairs = torch.complex(*heads.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    q, k, v = (
        project(name, values).unflatten(2, (-1, width)).transpose(1, 2)
        for name, values in (("query", x), ("key", source), ("value", source))
    )
    q, k = (turned(q), turned(k)) if layer.rotary else (q, k)
    allowed = torch.ones(x.shape[1], source.shape[1], dtype=bool)
    allowed = allowed.tril() if layer.causal else allowed
    allowed = allowed if real is None else allowed & real[:, None, None, :]
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, allowed, enable_gqa=True)
    return project("output", y.transpose(1, 2).flatten(2))


def attention(torch, layer, x, p, real):
    if layer.rotary or layer.key_heads:
        return general_attention(torch, layer, x, p, real)
    module = torch.nn.MultiheadAttention(x.shape[2], layer.heads, bias=layer.bias, batch_first=True)
    later, padding = forbidden(torch, layer, x, real)
    options = {"attn_mask": later, "key_padding_mask": padding, "need_weights": False}
    return torch.func.functional_call(module, attention_weights(torch, p), (x, x, x), options)[0]


def transformer(torch, layer, x, p, real):
    module = torch.nn.TransformerEncoderLayer(
        x.shape[2], layer.heads, layer.hidden, 0.0, "gelu", batch_first=True, norm_first=True
    )
    own = attention_weights(torch, within(p, "attention."))
    weights = {f"self_attn.{name}": value for name, value in own.items()}
    names = {"norm1": "attention_norm", "norm2": "hidden_norm"}
    for theirs, ours in (names | {"linear1": "expand", "linear2": "contract"}).items():
        weights |= {f"{theirs}.{name}": v.t() for name, v in within(p, f"{ours}.").items()}
    return torch.func.functional_call(module, weights, (x, *forbidden(torch, layer, x, real)))


def embedding(torch, layer, x, p, real):
    y = torch.nn.functional.embedding(x, p["weight"])
    return y if layer.padding_id is None else y * (x != layer.padding_id)[..., None]


def places(torch, x, real):
    return torch.arange(x.shape[1]) if real is None else real.cumsum(1) - real.long()


def sinusoids(torch, layer, x, p, real):
    rates = 10_000 ** -(torch.arange(0, x.shape[2], 2, dtype=x.dtype) / x.shape[2])
    angles = places(torch, x, real)[..., None] * rates
    return x + torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)[..., : x.shape[2]]


ORACLES = {
    **dict.fromkeys([nnx.ConvTranspose1D, nnx.ConvTranspose2D], conv_transpose),
    **dict.fromkeys([nnx.Upsample1D, nnx.Upsample2D], upsample),
    **dict.fromkeys([nnx.FirstStep, nnx.LastStep], end_step),
    nnx.GroupNorm: group_norm,
    nnx.RMSNorm: lambda torch, layer, x, p, real: torch.rms_norm(
        x, x.shape[-1:], p["weight"], 1e-5
    ),
    **dict.fromkeys([nnx.Conv1D, nnx.Conv2D], conv),
    **dict.fromkeys([nnx.MaxPool1D, nnx.MaxPool2D], max_pool),
    **dict.fromkeys([nnx.AveragePool1D, nnx.AveragePool2D], average_pool),
    **dict.fromkeys([nnx.GlobalMaxPool, nnx.GlobalAveragePool], global_pool),
    **dict.fromkeys([nnx.RNN, nnx.GRU, nnx.LSTM, nnx.Bidirectional], recurrent),
    nnx.MultiHeadAttention: attention,
    nnx.TransformerBlock: transformer,
    nnx.Embedding: embedding,
    nnx.PositionEmbedding: lambda torch, layer, x, p, real: x + p["weight"][places(torch, x, real)],
    nnx.SinusoidalPositions: sinusoids,
    nnx.Flatten: lambda torch, layer, x, p, real: x.flatten(1),
    nnx.Reshape: lambda torch, layer, x, p, real: x.reshape(len(x), *layer.shape),
    nnx.ReLU: lambda torch, layer, x, p, real: x.relu(),
}

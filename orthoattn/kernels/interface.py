"""`attention`: checks a call, in our terms or in Flax's, and turns it into a `Request`."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from orthoattn import sharding
from orthoattn.errors import require
from orthoattn.kernels import dispatch, reference
from orthoattn.kernels.bias import PositionBias
from orthoattn.kernels.mask import Mask
from orthoattn.kernels.request import Request

F = TypeVar("F", bound=Callable[..., Array])


def _on_any_mesh(function: F) -> F:
    """Leaves explicit mesh axes to the compiler during the call. The result is sharded as q is."""

    @functools.wraps(function)
    def call(q: Array, *others: Array, **options: object) -> Array:
        # A Flax module to sow into is a pytree too, which must not be copied.
        module = options.pop("module", None)
        axes = sharding.ExplicitAxes.of(jnp.asarray(q), others, options)
        if axes is None:
            return function(q, *others, module=module, **options)
        q, others, options = axes.enter((q, others, options))
        with axes.automatic():
            out = function(q, *others, module=module, **options)
        return axes.leave(out, axes.spec)

    return cast(F, call)


@_on_any_mesh
def attention(
    q: Float[Array, "*batch q_length heads size"],
    k: Float[Array, "*batch kv_length kv_heads size"],
    v: Float[Array, "*batch kv_length kv_heads size"],
    *,
    causal: bool = False,
    window: int | None = None,
    segment_ids: Int[Array, "*batch q_length"] | None = None,
    kv_segment_ids: Int[Array, "*batch kv_length"] | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    position_bias: PositionBias | None = None,
    scale: float | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: PRNGKeyArray | None = None,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    backend: str = "auto",
    interpret: bool = False,
    # Linen silently drops the arguments that an `attention_fn` does not name.
    is_causal: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    force_fp32_for_softmax: bool = True,
    module: Any = None,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
) -> Float[Array, "*batch q_length heads size"]:
    """Computes `softmax(scale * q kᵀ + bias + mask) v`, without storing the weights.

    It can be the `attention_fn` of Flax's `MultiHeadAttention`, in Linen and in NNX. A query that
    sees no key gives zeros, where Flax gives the mean of all values.

    Args:
      q: The queries.
      k: The keys. Groups of query heads may share a key head, and the length may differ.
      v: The values, shaped as the keys.
      causal: Hide later keys. If the lengths differ, the last positions are aligned.
      window: With `causal`, a query sees itself and the `window - 1` keys before it.
      segment_ids: A query sees only keys of its own segment. Segment 0 is padding.
      kv_segment_ids: The keys' segments; by default `segment_ids`.
      mask: Hides the keys where it is False or 0. It broadcasts to the shape of the logits,
        [*batch, heads, q_length, kv_length].
      bias: Is added to the logits, and broadcasts to their shape.
      position_bias: An `ALiBi` or a `T5Bias`, which need no array of that shape.
      scale: By default `1 / sqrt(size)`.
      dropout_rate: The share of the weights to drop. The same key drops the same ones as in Flax.
      dropout_rng: The key for dropout.
      broadcast_dropout: Drop the same weights in every row of the batch and every head.
      deterministic: Drop nothing.
      backend: `auto`, `reference`, `xla`, `pallas_tpu`, `pallas_gpu`, `cudnn` or
        `pallas_gpu_nondeterministic`. A named backend raises `ValueError` for what it cannot do,
        and `auto` takes one that can, with a warning if that is no kernel.
      interpret: Run a Pallas kernel in its interpreter, on any device.
      is_causal: As `causal`, but with the first positions aligned, as in JAX and NNX.
      dtype: What to cast q, k and v to.
      precision: Any `jax.lax.Precision` is met, since products always take the highest.
      force_fp32_for_softmax: Always met, since the softmax is always in float32.
      module: A Flax module to sow "attention_weights" into. They are computed apart.
      qk_attn_weights_einsum: Must be None, since a kernel's products cannot be replaced.
      attn_weights_value_einsum: Likewise.

    >>> x = jnp.ones((1, 5, 2, 8))
    >>> attention(x, x, x, causal=True).shape
    (1, 5, 2, 8)
    """
    q, k, v = (jnp.asarray(x, dtype) for x in (q, k, v))
    _check_shapes(q, k, v, position_bias)
    _check_products(precision, qk_attn_weights_einsum or attn_weights_value_einsum)
    *batch, q_length, heads, size = q.shape
    kv_length = k.shape[-3]
    logits_shape = (*batch, heads, q_length, kv_length)

    array = _per_logit("mask", mask, logits_shape, bool)
    if is_causal and q_length == kv_length:
        causal = True
    elif is_causal:
        earlier = jnp.tri(q_length, kv_length, dtype=bool)[None, None]
        array = earlier if array is None else array & earlier
    require(bias is None or jnp.result_type(bias) != jnp.bool, "a boolean bias must go in mask=")
    require(0 <= dropout_rate < 1, f"dropout_rate must be in [0, 1), not {dropout_rate}")
    kept = None
    if dropout_rate and not deterministic:
        require(dropout_rng is not None, "dropout_rate needs a dropout_rng, or deterministic=True")
        shape = logits_shape[-2:] if broadcast_dropout else logits_shape
        kept = jax.random.bernoulli(jnp.asarray(dropout_rng), 1 - dropout_rate, shape)

    q_ids, kv_ids = _segments(q, k, segment_ids, kv_segment_ids)
    request = Request(
        q=q.reshape(-1, *q.shape[-3:]),
        k=k.reshape(-1, *k.shape[-3:]),
        v=v.reshape(-1, *v.shape[-3:]),
        mask=Mask(causal, _window(window, causal, kv_length), q_ids, kv_ids, array),
        scale=float(size**-0.5 if scale is None else scale),
        device_kind=sharding.device_kind(q),
        position_bias=position_bias,
        bias=_per_logit("bias", bias, logits_shape, jnp.float32),
        kept=_per_logit("dropout", kept, logits_shape, bool),
        interpret=interpret,
        traced=any(isinstance(x, jax.core.Tracer) for x in (q, k, v)),
    )
    if module is not None:
        _sow(module, reference.weights(request).reshape(logits_shape).astype(q.dtype))
    out = dispatch.attend(request, backend).reshape(q.shape)
    return out if kept is None else (out / (1 - dropout_rate)).astype(out.dtype)


def _check_shapes(q: Array, k: Array, v: Array, position_bias: PositionBias | None) -> None:
    shapes = f"q {q.shape}, k {k.shape}, v {v.shape}"
    require(q.ndim == k.ndim >= 3, f"expected [batch, length, heads, size] arrays: {shapes}")
    require(q.size and k.size, f"q, k and v cannot be empty: {shapes}")
    require(k.shape == v.shape, f"k and v must have the same shape: {shapes}")
    require(
        (q.shape[:-3], q.shape[-1]) == (k.shape[:-3], k.shape[-1]),
        f"q and k must have the same batch and head size: {shapes}",
    )
    require(q.shape[-2] % k.shape[-2] == 0, f"k's heads must divide q's heads: {shapes}")
    require(
        q.dtype == k.dtype == v.dtype and jnp.issubdtype(q.dtype, jnp.floating),
        f"q, k and v must share one floating dtype, not {q.dtype}, {k.dtype} and {v.dtype}",
    )
    if position_bias is not None:
        require(
            isinstance(position_bias, PositionBias),
            "position_bias must be an ALiBi or a T5Bias; an array goes in bias=",
        )
        require(
            position_bias.num_heads == q.shape[-2],
            f"position_bias has {position_bias.num_heads} heads, but q has {q.shape[-2]}",
        )


def _check_products(precision: jax.lax.PrecisionLike, einsum: Callable[..., Array] | None) -> None:
    require(
        einsum is None,
        "a kernel's products cannot be replaced: leave qk_attn_weights_einsum and "
        "attn_weights_value_einsum unset",
    )
    levels = [None, *jax.lax.Precision, "default", "fastest", "high", "highest"]
    levels += ["bfloat16", "bfloat16_3x", "tensorfloat32", "float32"]
    pair = precision if isinstance(precision, tuple) else (precision,)
    require(
        all(level in levels for level in pair),
        f"precision must be a jax.lax.Precision, not {precision}: kernels choose their algorithms",
    )


def _window(window: int | None, causal: bool, kv_length: int) -> int | None:
    """The window, or None if it hides nothing."""
    if window is None:
        return None
    require(
        isinstance(window, numbers.Integral) and not isinstance(window, bool) and window > 0,
        f"window must be a positive integer, not {window!r}",
    )
    require(causal, "window needs causal=True: a query sees itself and the keys before it")
    return int(window) if window < kv_length else None


def _segments(
    q: Array, k: Array, q_ids: Array | None, kv_ids: Array | None
) -> tuple[Array | None, Array | None]:
    def checked(name: str, ids: Array, x: Array) -> Array:
        ids = jnp.asarray(ids, jnp.int32)
        require(
            ids.shape == x.shape[:-2], f"{name} must have shape {x.shape[:-2]}, not {ids.shape}"
        )
        return ids.reshape(-1, ids.shape[-1])

    if q_ids is None:
        require(kv_ids is None, "kv_segment_ids needs segment_ids for the queries too")
        return None, None
    kv_ids = q_ids if kv_ids is None else kv_ids
    return checked("segment_ids", q_ids, q), checked("kv_segment_ids", kv_ids, k)


def _per_logit(
    name: str, array: ArrayLike | None, shape: tuple[int, ...], dtype: DTypeLike
) -> Array | None:
    """An array that broadcasts to the logits' `shape`, as [#batch, #heads, #q, #kv]."""
    if array is None:
        return None
    x = jnp.asarray(array).astype(dtype)
    own = (1,) * (len(shape) - x.ndim) + x.shape
    require(
        len(own) == len(shape) and all(n in (1, full) for n, full in zip(own, shape, strict=True)),
        f"{name} must broadcast to [batch, heads, q_length, kv_length] = {shape}, not {x.shape}",
    )
    if math.prod(own[:-3]) > 1:
        x = jnp.broadcast_to(x, shape[:-3] + own[-3:])
    return x.reshape(-1, *own[-3:])


def _sow(module: Any, weights: Array) -> None:
    from flax import nnx  # Slow to import, and whoever passes a module has paid for it.

    collection: Any = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
    module.sow(collection, "attention_weights", weights)

"""Records what happens inside a Transformer, by watching its modules from outside."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from orthoattn.analysis.inputs import Example, as_example
from orthoattn.errors import require
from orthoattn.layers.attention import Attention
from orthoattn.layers.block import Block
from orthoattn.layers.cross_attention import CrossAttention
from orthoattn.layers.experts import Experts
from orthoattn.layers.extras import Gates
from orthoattn.layers.feed_forward import FeedForward
from orthoattn.layers.positions import Position
from orthoattn.runs.run import Run

Records = dict[str, list[Any]]  # One array a layer, for each field of a `Capture`.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Capture:
    """One input's way through a stack of blocks. What a model does not have is None.

    Attributes:
      tokens: A label for each position.
      residual: [layers + 1, length, width]: each block's input, and the last one's output.
      queries: [layers, heads, length, size], after any affine and rotation.
      keys: [layers, key heads, length, size], likewise.
      values: Shaped as the keys.
      attention: [layers, heads, length, length]; a row holds one query's weights.
      gates: [layers, length, heads]: the factor on each head's output.
      activations: [layers, length, mlp_dim], inside a dense feed-forward.
      routing: [layers, length, experts]: the gates of the chosen experts, and 0 for the others.
      cross_attention: [layers, heads, length, memory].
      encoder: The source's own capture, in an encoder-decoder.
      outputs: The network's logits or predictions.
    """

    tokens: list[str]
    residual: np.ndarray
    values: np.ndarray
    attention: np.ndarray
    queries: np.ndarray | None = None
    keys: np.ndarray | None = None
    gates: np.ndarray | None = None
    activations: np.ndarray | None = None
    routing: np.ndarray | None = None
    cross_attention: np.ndarray | None = None
    encoder: "Capture | None" = None
    outputs: np.ndarray | None = None

    def __repr__(self) -> str:
        arrays = (f"{k} {v.shape}" for k, v in vars(self).items() if isinstance(v, np.ndarray))
        return f"<Capture of {len(self.tokens)} tokens: {', '.join(arrays)}>"


def capture(run: Run, text: Example, *, target: Example | None = None) -> Capture:
    """Runs one input through a run's Transformer, in memory quadratic in its length.

    Args:
      run: What `train` or `load` returned.
      text: A text, or token ids; or one image, or one sound's frames, as the network reads them.
      target: The translation that an encoder-decoder's decoder reads.
    """
    network = run.config.model.network
    require(run.config.model.uses("attention"), f"model.network={network} is not a Transformer")
    arguments, labels = as_example(run, text, target)
    outputs, stacks = jax.device_get(_record(run.model, run.variables, *arguments))
    encoder = None
    if "encoder" in stacks:
        encoder = _assemble(stacks["encoder"], labels.pop(0))
    found = _assemble(stacks["stack"], labels[0])
    return dataclasses.replace(found, encoder=encoder, outputs=np.asarray(outputs[0], np.float32))


@functools.partial(jax.jit, static_argnums=0)
def _record(model: nn.Module, variables: Any, *arguments: Any) -> tuple[Any, dict[str, Records]]:
    stacks: dict[str, Records] = {}

    def watch(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        result = call(*args, **kwargs)
        for name, value in _observe(context.module, context.method_name, args, result).items():
            records = stacks.setdefault(context.module.path[0], collections.defaultdict(list))
            if name != "input" or not records["residual"]:
                records["residual" if name == "input" else name].append(value.astype(jnp.float32))
        return result

    with nn.intercept_methods(watch):
        # A mutable "intermediates" makes a scanned stack run layer by layer.
        outputs, _ = model.apply(variables, *arguments, mutable="intermediates")
    return outputs, {name: dict(records) for name, records in stacks.items()}


def _observe(module: Any, method: str, args: tuple, result: Any) -> dict[str, Any]:
    """What one call of one module's method shows."""
    parent = module.parent
    if isinstance(module, Block) and method == "__call__":
        return {"input": args[0], "residual": result}
    if isinstance(module, CrossAttention):
        if method != "kernel":
            return {}
        return {"cross_attention": module.weights(*args[:2], *args[3:])}
    if isinstance(module, Attention) and method == "kernel":
        q, k, v, context, position = args
        scored = {"queries": q, "keys": k} if module.has_qk else {}
        return scored | {"values": v, "attention": module.weights(q, k, context, position)}
    if isinstance(module, Attention) and method == "dot_products" and module.needs_max_length:
        return {"queries": args[0], "keys": args[1]}
    if isinstance(module, Attention) and method == "average":
        weights, v = args
        shape = len(v), module.config.num_heads, *weights.shape[2:]
        return {"values": v, "attention": jnp.broadcast_to(weights, shape)}
    if isinstance(module, Position) and method == "attend" and module.path:  # Not the copy below.
        x, q, k, v, context = args
        # Averaging one-hot values gives back the weights, however they were computed.
        one_hot = jnp.broadcast_to(jnp.eye(v.shape[1])[:, None], (*v.shape[:3], v.shape[1]))
        copy = module.clone(parent=None, name=None)
        mixed: Any = copy.apply(module.variables, x, q, k, one_hot, context, method="attend")
        return {"queries": q, "keys": k, "values": v, "attention": mixed.swapaxes(1, 2)}
    if isinstance(module, Gates) and not isinstance(parent, CrossAttention):
        return {"gates": result}
    if isinstance(parent, FeedForward) and module.name == "down":
        return {"activations": args[0]}
    if isinstance(parent, Experts) and module.name == "router":
        chances = jax.nn.softmax(result)
        chosen = jax.lax.top_k(chances, parent.config.experts_per_token)[1]
        return {"routing": chances * jax.nn.one_hot(chosen, chances.shape[-1]).sum(-2)}
    return {}


def _assemble(records: Records, labels: list[str] | None) -> Capture:
    """Joins the rows, which in a cascade are the segments of the one input."""
    arrays = {name: np.stack(layers) for name, layers in records.items()}
    layers, rows, heads, size, _ = arrays["attention"].shape
    length = len(labels) if labels else rows * size
    fields: dict[str, Any] = {}
    for name, x in arrays.items():
        if name == "attention":
            x = np.einsum("lrhqk,rs->lhrqsk", x, np.eye(rows, dtype=x.dtype))
            fields[name] = x.reshape(layers, heads, rows * size, -1)[..., :length, :length]
            continue
        x = x.swapaxes(2, 3) if name == "cross_attention" else x
        x = x.reshape(len(x), -1, *x.shape[3:])[:, :length]
        fields[name] = x.swapaxes(1, 2) if x.ndim == 4 else x
    return Capture(tokens=labels or [str(i) for i in range(length)], **fields)

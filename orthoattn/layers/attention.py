"""Attention layers: the base of every kind, the dot product, and its drop-in form."""

from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from orthoattn import kernels
from orthoattn.errors import require
from orthoattn.layers.attention_config import POSITIONS, PROJECTIONS, AttentionConfig, Sampling
from orthoattn.layers.context import Context
from orthoattn.layers.extras import Affine, Extras, Gates, RecipeName, of_previous_token
from orthoattn.layers.positions import Heads, Hidden, Logits, Position
from orthoattn.layers.weights import Linear
from orthoattn.sharding import constrain


class Attention(nn.Module):
    """The value and output projections around `mix`, which each kind of attention defines."""

    config: AttentionConfig

    has_qk: ClassVar[bool] = False
    needs_max_length: ClassVar[bool] = False

    @classmethod
    def check(cls, config: AttentionConfig) -> None:
        """Raises `UserError` for settings that make no sense with this kind."""
        require(
            config.cache != "keys",
            f"model.cache=keys needs model.attention=dot_product, not {config.attention}",
        )

    @nn.compact
    def __call__(self, x: Hidden, context: Context, *arguments: Any) -> Hidden:
        mixed = self.mix(x, context, *arguments)
        if self.config.extras.head_gates:
            mixed *= Gates(self.config.num_heads, name="gates")(x)[..., None]
        mixed = constrain(mixed.reshape(x.shape), "batch", "length", "heads")
        gain, use_bias = self.config.output_gain, self.config.use_bias
        return Linear(x.shape[-1], ("heads", "embed"), gain, use_bias, name="out")(mixed)

    def mix(self, x: Hidden, context: Context) -> Heads:
        """Each head's average of the values."""
        raise NotImplementedError

    @nn.nowrap
    def value_layer(self) -> Linear:
        features = self.config.num_kv_heads * self.config.head_size
        return Linear(features, ("embed", "heads"), use_bias=self.config.use_bias, name="value")

    @nn.nowrap
    def position_layer(self) -> Position:
        return POSITIONS[self.config.position](self.config, name="position")

    def split_heads(self, x: Float[Array, "batch length features"]) -> Heads:
        x = constrain(x, "batch", "length", "heads")
        return x.reshape(*x.shape[:2], -1, self.config.head_size)

    def dot_products(self, q: Heads, k: Heads) -> Logits:
        """All the logits at once, for a decoding step or a kind that no kernel can serve."""
        groups = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
        logits = jnp.einsum("bqhgd,bkhd->bhgqk", groups, k, preferred_element_type=jnp.float32)
        return logits.reshape(len(q), -1, *logits.shape[3:]) * q.shape[3] ** -0.5

    def average(self, weights: Logits, v: Heads) -> Heads:
        """Applies attention weights to the values, which groups of heads may share."""
        weights = jnp.broadcast_to(weights, (len(v), self.config.num_heads, *weights.shape[2:]))
        groups = weights.reshape(len(v), v.shape[2], -1, *weights.shape[2:]).astype(v.dtype)
        out = jnp.einsum("bhgqk,bkhd->bqhgd", groups, v)
        return out.reshape(*out.shape[:2], -1, v.shape[3])

    def attend(self, q: Heads, k: Heads, v: Heads, context: Context, position: Position) -> Heads:
        """Softmax attention: in a kernel, or over the cache in a decoding step."""
        k, v = context.remember(self, "keys", k), context.remember(self, "values", v)
        if context.resumed:
            return self.average(self.weights(q, k, context, position), v)
        return self.kernel(q, k, v, context, position)

    def weights(self, q: Heads, k: Heads, context: Context, position: Position) -> Logits:
        """The attention weights that `kernel` applies without ever holding them."""
        logits = position.add_bias(self.dot_products(q, k), context)
        return context.softmax(logits, self.config.causal)

    def kernel(self, q: Heads, k: Heads, v: Heads, context: Context, position: Position) -> Heads:
        return kernels.attention(
            q,
            k,
            v,
            causal=self.config.causal,
            segment_ids=context.segment_ids,
            kv_segment_ids=context.key_segment_ids,
            position_bias=position.bias(),
            backend=self.config.backend,
        )


class UniformAttention(Attention):
    """No scores: the mean of the visible values, weighted only by a position bias."""

    def mix(self, x: Hidden, context: Context) -> Heads:
        v = self.split_heads(self.value_layer()(x))
        q = self.split_heads(jnp.zeros_like(x))
        return self.attend(q, jnp.zeros_like(v), v, context, self.position_layer())


class DotProductAttention(Attention):
    """`softmax(q kᵀ / √size) v`, with q and k from the projections that `qk` names."""

    has_qk = True

    @classmethod
    def check(cls, config: AttentionConfig) -> None:
        grouped = config.num_kv_heads != config.num_heads
        require(
            not (grouped and config.qk_sampling == "tied"),
            "model.qk_sampling=tied needs model.num_kv_heads to equal model.num_heads",
        )
        conflicts = {
            f"model.qk={config.qk}": not PROJECTIONS[config.qk].is_orthogonal,
            "model.qk_sampling=independent": config.qk_sampling == "independent",
            f"model.num_kv_heads={config.num_kv_heads}": grouped,
            "model.use_bias": config.use_bias,
            f"model.position={config.position}": POSITIONS[config.position].replaces_attention,
        }
        for setting, conflict in conflicts.items():
            require(
                not (conflict and config.cache == "keys"),
                "model.cache=keys recovers the values through a square orthogonal key "
                f"projection, which {setting} rules out",
            )

    @nn.nowrap
    def qk_layers(self) -> tuple[Any, Any, Affine, Affine]:
        """The query and key projections, and the affine maps that follow them."""
        config, projection = self.config, PROJECTIONS[self.config.qk]
        query = projection(config, config.projected_queries, name="query")
        tied = config.qk_sampling == "tied"
        key = query if tied else projection(config, config.num_kv_heads, name="key")
        query_affine = Affine(config.extras, name="query_affine")
        return query, key, query_affine, Affine(config.extras, name="key_affine")

    @nn.nowrap
    def queries_and_keys(
        self, x: Hidden, context: Context, position: Position, *, keys_only: bool = False
    ) -> tuple[Heads, Heads, Any, Hidden]:
        """Q and k as the logits use them; then the key projection, and its bare output.

        With `keys_only` that output is cached, and the keys are those of the whole cache.
        """
        config = self.config
        query, key, query_affine, key_affine = self.qk_layers()
        q, own_k = query(x), key(x)
        k = raw_k = context.remember(self, "keys", own_k) if keys_only else own_k
        key_positions = context.key_positions if keys_only else context.positions
        if config.induction_heads:
            # The last heads compare this token with the one before each key, through one map.
            first = k.shape[-1] - config.induction_heads * config.head_size
            if config.qk_sampling != "tied":
                asked = jnp.repeat(self.split_heads(own_k[..., first:]), config.group, axis=2)
                q = jnp.concatenate([q, asked.reshape(*q.shape[:2], -1)], axis=-1)
            before = None if keys_only else context.last(self, "last_key", k[..., first:])
            earlier = of_previous_token(k[..., first:], key_positions, before)
            k = jnp.concatenate([k[..., :first], earlier], axis=-1)

        def rotate(x: Hidden, positions: Array, unturned: int) -> Heads:
            """An induction head matches at any distance, so it is not rotated."""
            heads = self.split_heads(x)
            if not unturned:
                return position.rotate(heads, positions)
            turned = position.rotate(heads[:, :, :-unturned], positions)
            return jnp.concatenate([turned, heads[:, :, -unturned:]], axis=2)

        q = rotate(query_affine(q), context.positions, config.induction_heads * config.group)
        return q, rotate(key_affine(k), key_positions, config.induction_heads), key, raw_k

    def mix(self, x: Hidden, context: Context) -> Heads:
        value, position = self.value_layer(), self.position_layer()
        keys_only = context.cache_length is not None and self.config.cache == "keys"
        q, k, key, raw_k = self.queries_and_keys(x, context, position, keys_only=keys_only)

        if keys_only:
            # X = K Wkᵀ, so V = K (Wkᵀ Wv); and Wkᵀ Wv = (Wvᵀ Wk)ᵀ needs no dense Wk.
            def fold() -> Array:
                return key(value(jnp.eye(x.shape[-1])).T).T.astype(x.dtype)

            keys_to_values = context.once(self, "folded", "keys_to_values", fold)
            if context.resumed:
                weights = self.weights(q, k, context, position)
                return _values_from_keys(weights, raw_k, keys_to_values)
            return self.kernel(q, k, self.split_heads(value(x)), context, position)

        v = self.split_heads(value(x))
        if position.replaces_attention:
            return position.attend(x, q, k, v, context)
        return self.attend(q, k, v, context, position)


def _values_from_keys(
    weights: Logits, keys: Hidden, keys_to_values: Float[Array, "width width"]
) -> Heads:
    """Head h's `(A_h K)(Wkᵀ Wv)_h`: averaging first is what keeps a step linear in the width."""
    averaged = jnp.einsum("bhqk,bkw->bhqw", weights.astype(keys.dtype), keys)
    by_head = keys_to_values.reshape(keys.shape[-1], weights.shape[1], -1)
    return jnp.einsum("bhqw,whd->bqhd", averaged, by_head)


class OrthogonalAttention(nn.Module):
    """Multi-head self-attention whose Q and K projections are frozen random orthogonal matrices.

    Each head computes `softmax((X Wq)(X Wk)ᵀ / √size) X Wv`, and `Wo` joins them. `Wq` and `Wk`
    are in the collection "frozen": differentiate with respect to "params" alone, and pass both.
    The defaults are that plain formula; the fields mean what the `model.*` keys mean.

    >>> import jax
    >>> layer, x = OrthogonalAttention(num_heads=8), jnp.ones((2, 10, 64))
    >>> variables = layer.init(jax.random.key(0), x)
    >>> sorted(variables["frozen"]), sorted(variables["params"])
    (['key', 'query'], ['out', 'value'])
    >>> layer.apply(variables, x).shape
    (2, 10, 64)
    """

    num_heads: int = 8
    causal: bool = False
    qk: str = "orthogonal"
    qk_sampling: Sampling = "sliced"
    qk_affine: bool | None = None
    position: str = "none"
    num_kv_heads: int | None = None
    backend: str = "auto"
    dtype: Any = None  # What to compute in; by default the dtype of the input.
    recipe: RecipeName = "plain"

    @nn.compact
    def __call__(self, x: Hidden, segment_ids: Int[Array, "batch length"] | None = None) -> Hidden:
        x = jnp.asarray(x, self.dtype)
        require(
            x.ndim == 3 and jnp.issubdtype(x.dtype, jnp.floating),
            f"expected floats shaped [batch, length, width], not {x.dtype}{list(x.shape)}",
        )
        require(
            not POSITIONS[self.position].acts_on_input,
            f"position={self.position} is added to a network's input, not inside attention",
        )
        config = AttentionConfig(
            d_model=x.shape[-1],
            num_heads=self.num_heads,
            num_kv_heads=self.num_heads if self.num_kv_heads is None else self.num_kv_heads,
            causal=self.causal,
            qk=self.qk,
            qk_sampling=self.qk_sampling,
            extras=Extras.of(self.recipe, qk_affine=self.qk_affine),
            position=self.position,
            backend=self.backend,
        )
        layer = DotProductAttention(config)
        nn.share_scope(self, layer)
        return layer(x, Context.of(x, segment_ids))

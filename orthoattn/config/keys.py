"""Every built-in config key, with its default and its meaning. `docs/config.md` says more.

A type such as `Count` or `Share` carries the key's bounds. Where a section has checks across its
keys, they are in a subclass in the file of that name.
"""

from typing import Annotated, Literal

from orthoattn.config.extensible import Extensible
from orthoattn.config.settings import (
    BelowOne,
    Count,
    Must,
    Natural,
    NonNegative,
    Positive,
    Settings,
    Share,
    Text,
    UpToOne,
)

Sampling = Literal["sliced", "independent", "tied"]
RandomWeights = Literal["orthogonal", "gaussian", "sparse"]
Backend = Literal[
    "auto", "reference", "xla", "pallas_tpu", "pallas_gpu", "pallas_gpu_nondeterministic", "cudnn"
]
Documents = Literal["file", "line", "paragraph"]
Quoting = Literal["auto", "csv", "none"]
Paths = Text | tuple[Text, ...]
Depth = Annotated[Count, Must("be at most 10,000", lambda n: n <= 10_000)]
Rate = Annotated[int, Must("lie between 1000 and 192000 Hz", lambda n: 1000 <= n <= 192_000)]
Masked = Annotated[float, Must("lie in [0.01, 1)", lambda x: 0.01 <= x < 1)]
Devices = Annotated[int, Must("be positive or -1", lambda n: n > 0 or n == -1)]


class RootKeys(Extensible):
    task: str = "language_model"  # What to learn.
    compilation_cache: str | None = None  # A folder for JAX's persistent cache.


class ModelKeys(Extensible, section="model"):
    # The shape.
    network: str = "decoder"  # The kind of network.
    d_model: Count = 128  # The width.
    num_layers: Depth = 4  # Blocks; on each side, in an encoder-decoder.
    num_heads: Count = 4  # Query heads.
    num_kv_heads: Count | None = None  # Key and value heads; by default, `num_heads`.
    head_dim: Count | None = None  # The size of a head; by default, the width over the heads.
    mlp_dim: Count | None = None  # The feed-forward's width; by default, 4 times the width.
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"  # auto is float32 on a CPU only.

    # Attention.
    attention: str = "dot_product"  # The kind of attention.
    qk: str | tuple[str, ...] = "orthogonal"  # The Q and K projections; or one kind a layer.
    qk_sampling: Sampling = "sliced"  # Whether heads share a matrix, and Wk is Wq.
    window: Count | tuple[Count | None, ...] | None = None  # The keys that a query sees.
    position: str = "rope"  # The position encoding.
    rope_base: Positive = 10_000.0  # Sets the longest wavelength.
    rope_scaling: tuple[Positive, ...] | None = None  # Llama 3's four numbers.
    max_length: Count | None = None  # The size of tables of positions; by default, `data.seq_len`.

    # What a recipe adds to the plain formula. A key that is None takes the recipe's value.
    recipe: str = "plain"  # A name in `recipes.py`.
    qk_affine: bool | None = None  # A trained scale and shift of q and k.
    qk_shift_rate: Positive | None = None  # Multiplies that shift's learning rate.
    qk_induction: BelowOne | None = None  # The share of key heads that are induction heads.
    qk_induction_start: Natural | None = None  # The first layer that has them.
    qk_features: bool | None = None  # Wq and Wk read the previous feed-forward's features.
    head_gates: bool | None = None  # A trained gate on each head's output.
    qk_norm: bool | None = None  # Normalises each head's q and k.

    # The block.
    block: str = "pre_norm"  # How its norms, layers and skips are joined.
    norm: Literal["rms", "layer"] = "rms"  # RMSNorm or LayerNorm.
    norm_gain: Literal["vector", "scalar", "none"] = "vector"  # What a norm trains.
    norm_eps: Positive = 1e-5  # Added to the variance.
    stack_norm: Literal["output", "input"] = "output"  # The norm after the blocks, or before.
    activation: str = "squared_relu"  # Of the feed-forward.
    use_bias: bool = False  # Biases in the value, output and feed-forward layers.
    qkv_bias: bool = False  # Biases in the query, key and value layers.
    dropout: BelowOne = 0.0  # On the input and on each branch's output.
    skips: bool = True  # False removes the residual connections.
    feed_forward: bool = True  # False leaves attention alone.
    frozen_layers: tuple[Natural, ...] = ()  # The blocks that are wholly frozen.
    num_experts: Count = 1  # 1 is a dense feed-forward.
    experts_per_token: Count = 2  # How many the router picks.
    balance_weight: NonNegative = 0.01  # The weight of the experts' balance loss.

    # Inputs and outputs.
    scale_embeddings: bool = True  # Multiplies the input embeddings by √width.
    tie_embeddings: bool = True  # False gives the output a table of its own.
    token_types: bool = False  # BERT's vector for each text of a pair.
    separator_id: int | None = None  # The token that ends the first text.
    pooling: Literal["mean", "first"] = "mean"  # What an encoder classifies from.
    token_head: bool = False  # BERT's head before the token logits.
    patch_size: Count = 4  # Pixels along a patch's side, or frames in a token.
    stem: tuple[Count, ...] = ()  # The channels of each convolution before the patches.

    # How it is computed. These leave the weights alone.
    backend: Backend = "auto"  # The attention kernel.
    cache: Literal["keys_and_values", "keys"] = "keys_and_values"  # What decoding keeps.
    cache_bits: Annotated[int, Must("be 8 or 4", lambda n: n in (8, 4))] | None = None  # Quantised.
    scan_layers: bool = False  # Compiles each run of like layers once.
    remat: bool | Literal["attention", "products"] = False  # Recomputes blocks going backward.

    # The zoo.
    qk_head_map: bool | None = None  # A trained matrix within each head.
    qk_low_rank: Share | None = None  # A trained correction's rank, as a share of the width.
    qk_key_mix: Share | None = None  # Mixes each key with the one before it.
    qk_blind: bool | None = None  # A control: ordinary heads see no content.
    signature_loss: NonNegative = 0.0  # The weight of the signature loss.
    segment_length: Count = 64  # Tokens in a cascade's segment.
    spectral_radius: BelowOne = 0.9  # Of a reservoir. From 1 on, it need not forget its start.
    leak_rate: UpToOne = 0.3  # Of a reservoir.
    ridge: NonNegative = 0.01  # The penalty of a closed-form readout.
    random_weights: RandomWeights = "orthogonal"  # An ELM's layer.

    @property
    def key_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.d_model // self.num_heads

    @property
    def hidden_dim(self) -> int:
        return self.mlp_dim or 4 * self.d_model

    @property
    def value_bias(self) -> bool:
        return self.use_bias or self.qkv_bias


class TrainKeys(Settings, section="train"):
    steps: Annotated[int, Must("be below 2**31", lambda n: n < 2**31)] = 1000  # Updates.
    tokens: Count | None = None  # A budget, in place of the steps.
    batch_size: Count = 16  # Rows in the global batch.
    seed: Annotated[int, Must("lie in [0, 2**32)", lambda n: 0 <= n < 2**32)] = 0  # Of all draws.
    learning_rate: Positive = 3e-3  # The peak.
    accumulation: Count = 1  # Micro-batches in a batch.
    cpu_precision: Literal["auto", "float32", "bfloat16"] = "auto"  # Of matrix products' operands.
    qk_draws: Count = 1  # Keeps the best of this many frozen draws.
    log_every: Count = 10  # Steps between rows of the log.


class OptimizerConfig(Extensible, section="optimizer"):
    kind: str = "adamw"  # The update rule.
    weight_decay: NonNegative = 0.1  # Decoupled, and on matrices only.
    beta1: BelowOne = 0.9  # The decay of Adam's mean.
    beta2: BelowOne = 0.95  # The decay of Adam's variance.
    momentum: BelowOne = 0.95  # Muon's.
    clip_norm: Positive | None = 1.0  # Of the whole gradient.
    warmup: BelowOne = 0.05  # A fraction of the steps.
    warmup_steps: Natural | None = None  # In place of the fraction.
    decay: Literal["cosine", "linear", "constant"] = "cosine"  # Of the learning rate.
    cooldown: UpToOne | None = None  # The last fraction of the steps; by default, all but warm-up.
    final_rate: Share = 0.1  # A fraction of the peak.


class PenaltyKeys(Settings, section="penalty"):
    kind: str | None = None  # An orthogonality penalty.
    weight: NonNegative | tuple[NonNegative, ...] = 0.01  # A list is spread evenly over the run.
    matrices: Literal["qk", "all", "stem"] = "qk"  # What it acts on.
    srip_version: Annotated[int, Must("be 1 or 2", lambda n: n in (1, 2))] = 2  # 1: always WᵀW.


class UnfreezeKeys(Settings, section="unfreeze"):
    step: Natural | None = None  # When the first layer's Q and K begin to train.
    every: Natural = 0  # Steps until each further layer's do.


class InitKeys(Settings, section="init"):
    run: str | None = None  # A work folder, whose weights and tokenizer this run starts from.
    checkpoint: str = "latest"  # Or "best", or a step.
    branch: bool = False  # Also takes its step, optimizer state and place in the data.
    fresh_qk: bool = False  # Leaves out its Q and K, which start as in a new run.


class AdapterKeys(Settings, section="adapter"):
    kind: Literal["none", "lora", "orthogonal"] | None = None  # Trains in place of dense layers.
    rank: Count = 8  # The width of an adapter's projection.
    base_dtype: Literal["float32", "bfloat16"] = "float32"  # Of the matrices that they freeze.


class DataKeys(Settings, section="data"):
    path: Paths = "builtin:pydoc"  # A file, folder, glob or dataset; or a list to mix.
    train: Paths | None = None  # The files to train on; by default, told by their names.
    valid: Paths | None = None  # The files to validate on.
    test: Paths | None = None  # The files to test on.
    valid_fraction: BelowOne = 0.05  # Held out when no file is named for validation.
    encoding: str = "utf-8"  # Of files without a byte-order mark.
    reader_version: int = 3  # The rules by which files are read.
    weights: tuple[Positive, ...] | None = None  # Each corpus's share of a mix.
    documents: Documents = "file"  # What counts as one document.
    text_field: Text = "text"  # The field or column with the text.
    tokenizer: Text = "bytes"  # Or "bpe", "words", or a tokenizer's path or name.
    vocab_size: Count | None = None  # Of a tokenizer that is trained here.
    seq_len: Count = 128  # Tokens, or frames, in a row.
    cache_dir: Text | None = None  # Where prepared data is kept.
    workers: Count | None = None  # Threads that tokenize.


class ExamplesConfig(Settings, section="examples"):
    label_field: Text = "label"  # The column with the label.
    pair_field: Text | None = None  # The column with a second text.
    exact_labels: bool = False  # Every spelling is a class of its own.
    regression: bool = False  # Labels are quantities.
    quoting: Quoting = "auto"  # Whether quotes in a table are CSV's.
    label_from: Literal["folder", "name"] = "folder"  # Where a file's label stands.
    test_files: Text | None = None  # A pattern of the file names to test on.
    test_fraction: BelowOne = 0.0  # Held out when there is no test split.


class GlueKeys(Settings, section="glue"):
    name: str = "sst2"  # One of the nine tasks.
    mismatched: bool = False  # MNLI's other dev and test sets.


class TranslationKeys(Settings, section="translation"):
    source: Text = "en"  # The ending of the source's files, or its TFDS field.
    target: Text = "de"  # The same for the target.
    label_smoothing: BelowOne = 0.0  # The weight of a uniform target.


class MaskingConfig(Settings, section="masking"):
    rate: Masked = 0.15  # The share of tokens to restore.


class ImagesKeys(Settings, section="images"):
    size: Count = 32  # Images are scaled and cropped to this square.
    channels: Annotated[int, Must("be 1 or 3", lambda n: n in (1, 3))] = 3  # Grey, or colour.
    shift: Natural = 0  # Training moves them by up to so many pixels.
    flip: bool = False  # Training mirrors them.


class AudioConfig(Settings, section="audio"):
    sample_rate: Rate = 16_000  # What sound is resampled to.
    mels: Count = 40  # The bands of a frame.


class ProbeConfig(Settings, section="probe"):
    examples: Annotated[int, Must("be at least 16", lambda n: n >= 16)] = 16_384  # To train on.
    symbols: Annotated[int, Must("be at least 2", lambda n: n >= 2)] = 32  # The alphabet's size.
    pairs: Count = 4  # The keys in a row of `multi_query_recall`.
    function: Literal["sine", "sinc", "product", "random"] = "sine"  # What to approximate.


class EvalConfig(Settings, section="eval"):
    every: Natural = 200  # Steps between validations; 0 for none.
    max_batches: Count | None = 32  # The size of the sample that training validates on.
    stride: Count | None = None  # A smaller one gives each scored token more context.
    sample_tokens: Natural = 0  # The length of the sample that `train` ends with.
    beams: Count = 4  # Of beam search.
    length_penalty: NonNegative = 1.0  # Beams rank by log-probability over length to this power.


class CheckpointConfig(Settings, section="checkpoint"):
    every: Count = 200  # Steps between checkpoints.
    keep: Count = 3  # How many of the latest stay.
    keep_best: bool = False  # Also keeps the step with the lowest validation loss.


class LogConfig(Settings, section="log"):
    wandb_project: str | None = None  # Also logs to Weights & Biases.
    attention_logits: bool = False  # Logs the largest attention logit.
    profile_after: Natural | None = None  # The step after which a trace is taken.
    profile_steps: Count = 3  # The length of that trace.


class MeshKeys(Settings, section="mesh"):
    data: Devices = -1  # Replicas of the model. -1 takes the devices that are left.
    fsdp: Devices = 1  # Shards of the weights and of the optimizer's state.
    expert: Devices = 1  # Shards of the experts.
    sequence: Devices = 1  # Shards of each row.
    tensor: Devices = 1  # Shards of the heads and of the feed-forward.


class DistributedKeys(Settings, section="distributed"):
    cluster: Literal["none", "tpu", "slurm"] = "none"  # Where to find the other hosts.
    coordinator: str | None = None  # HOST:PORT, for any other cluster.
    num_processes: Count | None = None  # How many join it.
    process_id: int | None = None  # This one's place among them.
    timeout: Count = 100  # Seconds before a silent host counts as lost.

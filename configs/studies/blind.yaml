# At the small size, the frozen arm's runs are those of `headline`.
format_version: 2
question: Do the frozen projections matter, or do heads that are blind to content do as well?
config: novels_small
settings: {train.tokens: 3e6, optimizer.cooldown: 0.2, eval.every: 0, checkpoint.every: 500}
arms:
  frozen:
  blind: {model.qk_blind: true}
rates: [1.5e-3, 3e-3, 6e-3]
search_at: {arm: frozen}
split: test
metrics: [perplexity]
claims:
  - {text: Blind heads cost 1% or more, arm: blind, against: frozen, relative: true, at_least: 0.01}
sizes:
  smoke:
    only: [blind]
    rates: [1e-2]
    search_at: {}
    seeds: 1
    split: valid
    settings:
      model: {d_model: 16, num_layers: 1, recipe: plain}
      data: {path: "builtin:pydoc", tokenizer: bytes, vocab_size: null, seq_len: 8, valid_fraction: 0.001}
      optimizer: {kind: adamw, warmup_steps: 1}
      train.tokens: 256
  small:
  full:
    settings: {model.d_model: 512, data.seq_len: 1024, train: {batch_size: 8, tokens: 9e6}}

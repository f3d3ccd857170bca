format_version: 2
question: Does frozen attention keep up at a length of 1,024, overall and where it must recall?
config: novels_small
settings:  # A batch has as many tokens as at a length of 128, so the baseline keeps its best rate.
  data.seq_len: 1024
  train: {batch_size: 2, tokens: 9e6}
  optimizer.cooldown: 0.2
  eval.every: 0
  checkpoint.every: 500
arms:
  learned: {model.qk: learned, model.recipe: tuned}
  shift: {model.qk: shift, model.recipe: late_induction}
  features: {model.qk: shift, model.recipe: features}
rates: [3e-3]
seeds: 1
split: test
metrics: [perplexity, recall_perplexity, early_loss, late_loss, passkey_gain]
claims:
  - &within {text: Within 1% overall, arm: features, against: learned, relative: true, at_most: 0.01}
  - {<<: *within, text: Within 5% on recall hits, metric: recall_perplexity, at_most: 0.05}
sizes:
  smoke:
    only: [features]
    split: valid
    settings:
      model: {d_model: 16, num_layers: 2}
      data: {path: "builtin:pydoc", tokenizer: bytes, vocab_size: null, seq_len: 64, valid_fraction: 0.001}
      optimizer: {kind: adamw, warmup_steps: 1}
      train: {batch_size: 8, tokens: 1024}
  small:

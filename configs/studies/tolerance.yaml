format_version: 2
question: Does frozen attention tolerate a wrong learning rate as well as learned QK with QK norm?
config: novels_small
settings:
  train.tokens: 5e5
  optimizer.warmup_steps: 25
  log.attention_logits: true
  eval.every: 0
  checkpoint.every: 500
winners:  # From `recipe`, where this baseline is 0.1% behind the first learned arm.
  learned: {model.qk: learned, model.recipe: tuned}
  frozen: {model.qk: shift, model.recipe: late_induction}
arms:
  learned, QK norm: {winner: learned, model.qk_norm: true}
  frozen: {winner: frozen}
  # The winners' affine follows the norm and can undo it. This arm and its claim were added after a look at the results.
  learned, plain, QK norm: {model.qk: learned, model.recipe: plain, model.qk_norm: true}
rates: [3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1]  # The range of Wortsman et al. (2023).
widen: 0
first_seed: 0  # Every seed runs at every rate, so the sensitivity rests on no choice.
metrics: [rate_sensitivity, loss, max_attention_logit]
claims:
  - &tolerant {text: It is no more sensitive, arm: frozen, against: "learned, QK norm", at_most: 0}
  - {<<: *tolerant, text: It is no more sensitive than the plain baseline, against: "learned, plain, QK norm"}
sizes:
  smoke:
    winners: {frozen: {model.recipe: plain}}
    only: [frozen]
    rates: [1e-2, 1e30]
    seeds: 1
    settings:
      model: {d_model: 16, num_layers: 1}
      data: {path: "builtin:pydoc", tokenizer: bytes, vocab_size: null, seq_len: 8, valid_fraction: 0.001}
      optimizer: {kind: adamw, warmup_steps: 1}
      train.tokens: 512
  small:
  full:
    settings: {model.d_model: 512, data.seq_len: 1024, train: {batch_size: 8, tokens: 3e6}}

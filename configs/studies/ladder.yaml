# At the small size, the runs of width 128 up to 9 million tokens are those of `headline`.
format_version: 2
question: Does the gap stay within 1% as the width and the tokens grow?
config: novels_small
settings: {optimizer.cooldown: 0.2, eval.every: 0, checkpoint.every: 500}
winners:  # From `recipe`, where this baseline is 0.1% behind the first learned arm.
  learned: {model.qk: learned, model.recipe: tuned}
  frozen: {model.qk: shift, model.recipe: late_induction}
arms:
  learned: {winner: learned}
  frozen: {winner: frozen}
vary: {model.d_model: [64, 128, 192], train.tokens: [3e6, 9e6, 18e6]}
skip: [{model.d_model: 192, train.tokens: 18e6}]
branch: true
rates: [1.5e-3, 3e-3, 6e-3]
search_at: {arm: learned, model.d_model: 128, train.tokens: 3e6}
seeds: 1
split: test
metrics: [perplexity, flops, trained_qk_share, epochs]
claims:
  - &within {text: Within 1%, arm: frozen, against: learned, relative: true, at_most: 0.01}
  - &flat {<<: *within, text: The gap grows by under 0.5% as the tokens double, trend: train.tokens, at_most: 0.005}
  - {<<: *flat, text: The gap grows by under 0.5% as the width doubles, trend: model.d_model}
  - {text: No token is repeated, arm: "frozen @ 128, 18e6", metric: epochs, at_most: 1}
sizes:
  smoke:
    winners: {frozen: {model.qk: shift, model.recipe: plain}}
    only: [frozen]
    vary: {model.d_model: [8], train.tokens: [256]}
    skip: []
    branch: false
    rates: [1e-2]
    search_at: {}
    split: valid
    settings:
      model.num_layers: 1
      data: {path: "builtin:pydoc", tokenizer: bytes, vocab_size: null, seq_len: 8, valid_fraction: 0.001}
      optimizer: {kind: adamw, warmup_steps: 1}
  small:
  full:
    vary: {model.d_model: [128, 256, 512], train.tokens: [3e6, 9e6, 18e6]}
    skip: []
    branch: false
    rates: [1.5e-3, 3e-3, 6e-3]
    search_at: {model.d_model: 512, train.tokens: 9e6}
    settings: {data.seq_len: 1024, train.batch_size: 8}

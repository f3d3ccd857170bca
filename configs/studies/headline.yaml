format_version: 2
question: Is the best frozen recipe level with the best learned baseline at equal tokens, and ahead at equal time?
config: novels_small
settings: {optimizer.cooldown: 0.2, eval.every: 0, checkpoint.every: 500}
winners:  # From `recipe`, where this baseline is 0.1% behind the first learned arm.
  learned: {model.qk: learned, model.recipe: tuned}
  frozen: {model.qk: shift, model.recipe: late_induction}
rates: [1.5e-3, 3e-3, 6e-3]
split: test
parts:
  equal time:
    arms:
      learned: {winner: learned}
      frozen: {winner: frozen}
      # The first learned arm of `recipe` at equal time, and the first at equal tokens.
      learned, key mix: {winner: learned, model.qk_key_mix: 0.5}
      learned, QK norm: {winner: learned, model.qk_norm: true}
    vary: {train.tokens: [3e6, 9e6, 10.5e6]}  # The last is for a step up to 1.16 times as fast.
    skip:
      - {arm: learned, train.tokens: 10.5e6}
      - {arm: "learned, key mix", train.tokens: 10.5e6}
      - {arm: "learned, QK norm", train.tokens: 9e6}
      - {arm: "learned, QK norm", train.tokens: 10.5e6}
    branch: true
    search_at: {arm: learned, train.tokens: 3e6}  # One rate for all, which favours the baseline.
    rounds: 300
    metrics: [perplexity, step_seconds, flops, trained_qk_share, epochs]
    sizes:
      smoke: {only: [frozen], vary: {train.tokens: [256, 640]}, skip: [], search_at: {}, rounds: 3}
      full:
        only: [learned, frozen]
        vary: {train.tokens: [3e6, 9e6, 11.5e6]}
        skip: []
        branch: false
        search_at: {train.tokens: 9e6}
        rounds: 50
claims:
  - &within
    text: Within 1% at 3 million tokens
    part: equal time
    arm: frozen @ 3e6
    against: learned @ 3e6
    relative: true
    at_most: 0.01
  - &at_nine {<<: *within, text: Within 1% at 9 million tokens, arm: frozen @ 9e6, against: learned @ 9e6}
  - {<<: *at_nine, text: 2% lower at equal time, equal_time: true, at_most: -0.02}
  - {<<: *at_nine, text: A step is 1.1 times as fast, metric: step_seconds, at_most: -0.091}
  - text: At most a quarter of the numbers train
    part: equal time
    arm: frozen @ 9e6
    metric: trained_qk_share
    at_most: 0.25
  - {text: No token is repeated, part: equal time, arm: frozen @ 10.5e6, metric: epochs, at_most: 1}
  - {<<: *within, text: Within 1% of QK norm at 3 million tokens, against: "learned, QK norm @ 3e6"}
  - {<<: *within, text: Within 1% of the key mix at 3 million tokens, against: "learned, key mix @ 3e6"}
  - &mixed {<<: *at_nine, text: Within 1% of the key mix at 9 million tokens, against: "learned, key mix @ 9e6"}
  - {<<: *mixed, text: 2% lower than the key mix at equal time, equal_time: true, at_most: -0.02}
  - {<<: *mixed, text: A step is 1.1 times as fast as the key mix's, metric: step_seconds, at_most: -0.091}
sizes:
  smoke:
    winners: {frozen: {model.qk: shift, model.recipe: plain}}
    rates: [1e-2]
    seeds: 1
    split: valid
    settings:
      model: {d_model: 16, num_layers: 1}
      data: {path: "builtin:pydoc", tokenizer: bytes, vocab_size: null, seq_len: 8, valid_fraction: 0.001}
      optimizer: {kind: adamw, warmup_steps: 1, cooldown: 0.5}
      train.log_every: 1
  small:
  full:
    rates: [1.5e-3, 3e-3, 6e-3]
    settings: {model.d_model: 512, model.dtype: bfloat16, data.seq_len: 1024, train.batch_size: 8}

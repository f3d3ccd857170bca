format_version: 2
question: Does the best frozen recipe reach 99% on both recall tasks?
settings: {optimizer.kind: muon, eval.every: 0, checkpoint.every: 2000}
winners:  # From `recipe`, where this baseline is 0.1% behind the first learned arm.
  learned: {model.qk: learned, model.recipe: tuned}
  frozen: {model.qk: shift, model.recipe: late_induction}
arms:
  learned, plain: {model.qk: learned, model.recipe: plain}
  learned: {winner: learned}
  frozen: {winner: frozen}
rates: [1e-3, 3e-3, 1e-2]
split: test
metrics: [accuracy]
parts:
  multi-query:
    config: multi_query_recall
    sizes:
      smoke:
        only: [frozen]
        settings: {probe: {examples: 64, symbols: 31}, data.seq_len: 16}
      full: {settings: {model.d_model: 128, data.seq_len: 256, probe.pairs: 16, train.steps: 8000}}
  keys that are values too:
    config: associative_recall
    sizes:
      smoke: {only: []}
      full: {only: []}
claims:
  - {text: 99% on the multi-query task, part: multi-query, arm: frozen, at_least: 0.99}
  - {text: 99% where keys are values too, part: keys that are values too, arm: frozen, at_least: 0.99}
sizes:
  smoke:
    winners: {frozen: {model.qk_key_mix: 0.5, model.recipe: plain}}
    rates: [1e-2]
    seeds: 1
    settings: {model.num_layers: 1, train.steps: 2}
  small:
  full:

# The search. `headline`, `blind`, `ladder`, `recall` and `tolerance` test a pair of its arms on other seeds.
format_version: 2
question: Which frozen recipe, and which learned baseline, is best in a given time on the novels?
config: novels_small
settings: {model.recipe: tuned, optimizer.cooldown: 0.2, eval.every: 0, checkpoint.every: 500}
arms:
  learned, tuned: {model.qk: learned}
  learned, plain: {model.qk: learned, model.recipe: plain}
  learned, plain, T5: {model.qk: learned, model.recipe: plain, model.position: t5}
  learned, plain, QK norm: {model.qk: learned, model.recipe: plain, model.qk_norm: true}
  learned, tuned, QK norm: {model.qk: learned, model.qk_norm: true}
  learned, tuned, key mix: {model.qk: learned, model.qk_key_mix: 0.5}
  learned, late induction: {model.qk: learned, model.recipe: late_induction}
  learned, late induction, QK norm: {model.qk: learned, model.recipe: late_induction, model.qk_norm: true}
  frozen, plain: {model.qk: orthogonal, model.recipe: plain}
  frozen, plain, T5: {model.qk: orthogonal, model.recipe: plain, model.position: t5}
  frozen, tuned: {model.qk: orthogonal}
  # These change the tuned recipe. Each trains at most a quarter of the numbers in Wq and Wk.
  shift: {model.qk: shift}
  shift, key mix: {model.qk: shift, model.qk_key_mix: 0.5}
  shift, low rank: {model.qk: shift, model.qk_low_rank: 0.09375}
  shift, head map: {model.qk: shift, model.qk_head_map: true, model.num_heads: 8}
  shift, late induction: {model.qk: shift, model.recipe: late_induction}
choose:
  learned:
    - learned, tuned
    - learned, plain
    - learned, plain, T5
    - learned, plain, QK norm
    - learned, tuned, QK norm
    - learned, tuned, key mix
    - learned, late induction
    - learned, late induction, QK norm
  frozen:
    - frozen, tuned
    - shift
    - shift, key mix
    - shift, low rank
    - shift, head map
    - shift, late induction
vary: {train.tokens: [2.25e6, 3e6]}  # Two budgets, to compare at equal time.
branch: true
rates: [1.5e-3, 3e-3, 6e-3]
search_at: {arm: "learned, tuned", train.tokens: 3e6}  # One rate for all, which favours the baseline.
seeds: 1
first_seed: 0
rounds: 120
metrics: [perplexity, trained_qk_share, step_seconds, flops]
claims:
  - {text: A shift costs under 0.5%, arm: shift, against: "frozen, tuned", relative: true, at_most: 0.005}
  - &gains {text: The key mix gains 0.5%, arm: "shift, key mix", against: shift, relative: true, at_most: -0.005}
  - {<<: *gains, text: The low-rank correction gains 0.5%, arm: "shift, low rank"}
  - {<<: *gains, text: The head map with 8 heads gains 0.5%, arm: "shift, head map"}
  - text: With T5's bias in place of RoPE, the plain formula's gap is under half of 35%
    arm: frozen, plain, T5
    against: learned, plain, T5
    relative: true
    at_most: 0.175
sizes:
  smoke:
    only: ["learned, tuned", "shift, low rank"]
    vary: {train.tokens: [256]}
    rates: [1e-2]
    search_at: {}
    branch: false
    rounds: 3
    settings:
      model: {d_model: 16, num_layers: 1}
      data: {path: "builtin:pydoc", tokenizer: bytes, vocab_size: null, seq_len: 8, valid_fraction: 0.001}
      optimizer: {kind: adamw, warmup_steps: 1}
  small:
  full:  # On an accelerator, compiling takes longer than these runs, so branches would not pay.
    vary: {train.tokens: [9e6]}
    rates: [1.5e-3, 3e-3, 6e-3]
    search_at: {arm: "learned, tuned"}
    branch: false
    settings: {model.d_model: 512, data.seq_len: 1024, train.batch_size: 8}

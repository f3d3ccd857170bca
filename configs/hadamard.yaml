# quickstart with structured projections that are never built as matrices
include: quickstart
model:
  qk: hadamard

# quickstart with learned Q and K, held near orthogonal by a fading penalty
include: quickstart
model:
  qk: learned
penalty:
  kind: so
  weight: [0.01, 0.001, 0]

# quickstart with Q and K learned in the first layer and frozen in the second
include: quickstart
model:
  qk: [learned, orthogonal]

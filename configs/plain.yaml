# quickstart with the plain formula: nothing trained between the frozen matrices and the softmax
include: quickstart
model:
  recipe: plain

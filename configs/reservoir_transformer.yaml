# quickstart with a whole frozen layer between two trained ones
include: quickstart
model:
  num_layers: 3
  frozen_layers: [1]

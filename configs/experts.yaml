# quickstart with four experts a layer, two of them for each token
include: quickstart
model:
  num_experts: 4
  experts_per_token: 2
  mlp_dim: 256

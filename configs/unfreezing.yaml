# quickstart whose Q and K start to train halfway, one layer after the other
include: quickstart
unfreeze:
  step: 500
  every: 100

# A first look at real data on a CPU.
patches:
  count: 20
train:
  epochs: 8
split:
  folds: 3

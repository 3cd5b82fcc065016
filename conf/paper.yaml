# The FOA-MIDL paper's protocol, spelled out so that the synthetic cohort is not scaled down.
split:
  protocol: holdout
  folds: 5
train:
  epochs: 100
patches:
  count: null  # Each model's own.
synthetic:
  voxel_mm: 1

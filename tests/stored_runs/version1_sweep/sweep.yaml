sweep:
  space:
    model.penalty:
      low: 0.01
      high: 100.0
      log: true
      step: null
  sampler: fssa
  trials: 3
  pruner: median
  warmup: 5
  folds: null

# For `foamidl sweep`: how a network is trained, and on how many patches.
sweep:
  trials: 30
  space:
    train.learning_rate: {low: 1.0e-4, high: 1.0e-2, log: true}
    train.batch_size: {low: 4, high: 16, step: 2}
    train.augment: [false, true]
    patches.count: [5, 10, 20]

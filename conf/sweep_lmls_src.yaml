# For `foamidl sweep`: LMLS-SRC's weights and the size of its regions, in place of its grid search.
model:
  name: lmls_src
regional:
  search: none
sweep:
  trials: 40
  space:
    regional.sparsity: {low: 1.0e-3, high: 1.0e+3, log: true}
    regional.margin: {low: 1.0e-3, high: 1.0e+3, log: true}
    regional.locality: {low: 1.0e-3, high: 1.0e+3, log: true}
    regional.region_mm: [12, 16, 24]

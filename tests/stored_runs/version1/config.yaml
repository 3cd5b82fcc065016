task: sick_vs_well
seed: 0
data:
  cohort: table
  root: toy/subjects.csv
  aligned: true
  max_failed: 0.1
external:
  cohort: null
  root: null
  aligned: null
labels:
  horizon_months: 36.0
  tolerance_months: 3.0
  late_converters: smci
  smc: nc
  emci: mci
  other_dementia: exclude
  scan_window_months: 3.0
  oasis_min_age: 60.0
  oasis_ad_cdr: 0.5
  date_order: auto
synthetic:
  people: 120
  voxel_mm: 2.0
  seed: 0
split:
  protocol: cv
  folds: 2
  test_share: 0.2
  val_share: 0.2
  seed: null
  file: null
model:
  name: foa_midl_no_cnn
  init_from: null
patches:
  count: 2
  size: 19
train:
  epochs: 1
  batch_size: 10
  learning_rate: 0.001
  average: true
  augment: false
  accelerator: auto
  precision: float32
  devices: 1
fssa:
  salps: 30
  rounds: 4
  radius: 3.0
  fitness: cross_entropy
  significance: 0.05
tracking:
  mode: disabled
  project: foamidl

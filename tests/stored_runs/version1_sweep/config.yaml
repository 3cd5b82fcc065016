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
  name: voxel_svm
  init_from: null
  penalty: null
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
  precision: auto
  compile: false
  devices: 1
  nodes: 1
fssa:
  salps: 30
  rounds: 4
  radius: 3.0
  fitness: cross_entropy
  significance: 0.05
regional:
  unit: null
  region_mm: null
  per_class: null
  atoms: null
  rounds: null
  search: null
  grid:
  - 0.001
  - 0.01
  - 0.1
  - 1.0
  - 10.0
  - 100.0
  - 1000.0
  sparsity: null
  margin: null
  locality: null
  classification: null
  ridge: null
  gamma: null
  neighbours: null
  nonzeros: null
  mean_weight: null
  score_training: false
maps:
  enabled: false
  subjects: 20
jobs:
  launcher: local
  workers: null
  partition: null
  minutes: 240
  cpus: 4
  memory_gb: 16
  sbatch: []
tracking:
  mode: disabled
  project: foamidl

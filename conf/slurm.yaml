# Folds, trials and preprocessing as Slurm jobs with one GPU each. Add your partition and account.
jobs:
  launcher: slurm
  workers: 8
  minutes: 240

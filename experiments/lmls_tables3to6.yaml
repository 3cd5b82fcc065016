# LMLS-SRC paper, Tables 3 to 6, split by person: training and test results on three and four
# classes. Tables 1 and 2 need a split by image, so only lmls_leakage.py makes them.
#   foamidl compare experiments/lmls_tables3to6.yaml data.root=path/to/kaggle
data:
  cohort: kaggle
split:
  protocol: cv
regional:
  score_training: true
compare:
  models: [lmls_src, src, ksvd, lc_ksvd, fddl, srdml, kernel_lr, lda, ridge]
  tasks: [kaggle_3class, kaggle_4class]

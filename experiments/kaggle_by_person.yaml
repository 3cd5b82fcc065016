# FOA-MIDL on the 200 people of the Kaggle set, each tested once.
#   foamidl experiment experiments/kaggle_by_person.yaml data.root=path/to/kaggle
task: demented_vs_nondemented
data:
  cohort: kaggle
split:
  protocol: cv
patches:
  count: 20
train:
  epochs: 8

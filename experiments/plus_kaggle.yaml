# FOA-MIDL+ against its own two paths and the voxel SVM, on the 200 people of the Kaggle set.
# Each seed draws its own splits, which compare.seeds would not:
#   for seed in 1 2 3; do
#     foamidl compare experiments/plus_kaggle.yaml data.root=path/to/kaggle seed=$seed out=runs/plus$seed
#   done
task: demented_vs_nondemented
data:
  cohort: kaggle
split:
  protocol: cv
compare:
  models: [foa_midl_plus, voxel_svm, voxel_ridge, foa_midl_plus_no_linear]

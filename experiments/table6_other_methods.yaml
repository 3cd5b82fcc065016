# FOA-MIDL paper, Table 6 and Figures 2 to 5: other kinds of method.
# Its Attention+MIL+CNN is da_midl. The last two models are not in the paper.
#   foamidl compare experiments/table6_other_methods.yaml data.root=path/to/ADNI
data:
  cohort: adni
compare:
  models: [foa_midl, da_midl, kmeans_densenet, multikernel_knn, voxel_svm, demographics]
  tasks: [ad_vs_nc, pmci_vs_smci]

# FOA-MIDL paper, Table 7: without the CNN, the attention, or FSSA (da_midl).
#   foamidl compare experiments/table7_ablation.yaml data.root=path/to/ADNI
data:
  cohort: adni
compare:
  models: [foa_midl, foa_midl_no_cnn, foa_midl_no_attention, da_midl]
  tasks: [ad_vs_nc]

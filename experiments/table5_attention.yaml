# FOA-MIDL paper, Table 5: the attention modules.
#   foamidl compare experiments/table5_attention.yaml data.root=path/to/ADNI
data:
  cohort: adni
compare:
  models: [foa_midl, da_midl, a_midl, s_midl, n_midl]
  tasks: [ad_vs_nc, pmci_vs_smci]

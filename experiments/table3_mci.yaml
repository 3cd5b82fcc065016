# FOA-MIDL paper, Table 3: each kind of MCI against controls, on ADNI.
#   foamidl compare experiments/table3_mci.yaml data.root=path/to/ADNI
data:
  cohort: adni
compare:
  models: [foa_midl, da_midl, hfcn, ldmil]
  tasks: [pmci_vs_nc, smci_vs_nc]

# FOA-MIDL paper, Table 2: AD and MCI conversion on ADNI, against the patch-level networks.
#   foamidl compare experiments/table2_adni.yaml data.root=path/to/ADNI
data:
  cohort: adni
compare:
  models: [foa_midl, da_midl, hfcn, ldmil]
  tasks: [ad_vs_nc, pmci_vs_smci]

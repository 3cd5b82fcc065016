# FOA-MIDL paper, Table 4: trained on ADNI, tested on AIBL. Its ADNI rows are Table 2.
#   foamidl compare experiments/table4_aibl.yaml data.root=path/to/ADNI external.root=path/to/AIBL
data:
  cohort: adni
external:
  cohort: aibl
compare:
  models: [foa_midl, da_midl, hfcn, ldmil]
  tasks: [ad_vs_nc, pmci_vs_smci]

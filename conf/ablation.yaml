# For `foamidl compare`: FOA-MIDL against itself with parts removed.
compare:
  models: [foa_midl, da_midl, a_midl, s_midl, n_midl, foa_midl_no_attention, foa_midl_no_cnn]

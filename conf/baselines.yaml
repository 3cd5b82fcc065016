# For `foamidl compare`: FOA-MIDL against every baseline that reads images.
compare:
  models: [foa_midl, da_midl, ldmil, hfcn, kmeans_densenet, multikernel_knn, voxel_svm]

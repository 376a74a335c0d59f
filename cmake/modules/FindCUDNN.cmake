include(SheafFind)
sheaf_find(CUDNN cudnn.h cudnn)

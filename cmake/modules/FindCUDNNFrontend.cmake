include(SheafFind)
sheaf_find(CUDNNFrontend cudnn_frontend.h)

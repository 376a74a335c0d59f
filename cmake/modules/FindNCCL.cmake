include(SheafFind)
sheaf_find(NCCL nccl.h nccl)

include(SheafFind)
sheaf_find(zstd zstd.h zstd)

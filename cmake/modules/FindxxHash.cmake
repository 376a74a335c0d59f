include(SheafFind)
sheaf_find(xxHash xxhash.h xxhash)

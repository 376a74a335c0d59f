include(SheafFind)
sheaf_find(CUTLASS cutlass/cutlass.h)

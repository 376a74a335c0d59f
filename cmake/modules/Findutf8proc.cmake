include(SheafFind)
sheaf_find(utf8proc utf8proc.h utf8proc)

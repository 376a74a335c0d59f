include(SheafFind)
sheaf_find(PCRE2 pcre2.h pcre2-8)

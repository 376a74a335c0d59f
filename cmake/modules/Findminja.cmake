include(SheafFind)
sheaf_find(minja minja/minja.hpp)

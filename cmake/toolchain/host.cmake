include(${CMAKE_CURRENT_LIST_DIR}/paths.cmake)

list(APPEND CMAKE_PREFIX_PATH ${sheaf_deps}/kokkos/usr ${sheaf_deps}/onednn/usr)

# Programs start under Debian 13's loader. RPATH, unlike RUNPATH, also serves the libraries that they load.
if(sheaf_runtime)
  set(CMAKE_EXE_LINKER_FLAGS_INIT
      "-Wl,--dynamic-linker=${sheaf_runtime}/ld-linux-x86-64.so.2,-rpath=${sheaf_runtime},--disable-new-dtags")
  list(JOIN sheaf_runtime_libraries " " CMAKE_CXX_STANDARD_LIBRARIES_INIT)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/paths.cmake)

list(APPEND CMAKE_PREFIX_PATH ${sheaf_deps}/kokkos/usr ${sheaf_deps}/onednn/usr)

# Programs start under Debian 13's loader. RPATH, unlike RUNPATH, also serves the libraries that they load.
# No cache entry holds this, so it also reaches a build folder that was configured before scripts/setup ran.
if(sheaf_runtime)
  string(JOIN "," sheaf_runtime_links ${sheaf_runtime_libraries}
         --dynamic-linker=${sheaf_runtime}/${sheaf_loader} --disable-new-dtags)
  sheaf_quote(CMAKE_CXX_STANDARD_LIBRARIES -Wl,${sheaf_runtime_links})
  set(CMAKE_BUILD_RPATH ${sheaf_runtime})
endif()

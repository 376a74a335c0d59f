# Each file is a benchmark program of the same name. Ask for one by name, or for all with `perf/all`.
file(GLOB benchmarks CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS benchmarks)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  # A benchmark links the folders that it includes, so that one of the data path builds without Kokkos.
  file(STRINGS ${source} includes REGEX "^#include \"[a-z]+/")
  list(TRANSFORM includes REPLACE "^#include \"([a-z]+)/.*" "sheaf_\\1")
  list(TRANSFORM includes REPLACE "^sheaf_core$" sheaf_base)
  list(TRANSFORM includes REPLACE "^sheaf_backend$" sheaf_registry)
  list(TRANSFORM includes REPLACE "^sheaf_support$" sheaf_test_support)
  target_link_libraries(${name} PRIVATE sheaf_base ${includes} CLI11::CLI11)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
endforeach()

# Installs the program together with the libraries that scripts/setup unpacked, so that it runs without them.
#
# They include a C library, which works only with its own loader. A program can name its loader only by an
# absolute path, so bin/sheaf is a script that starts the loader wherever the installation lies.
set(private ${CMAKE_INSTALL_LIBDIR}/sheaf)
file(RELATIVE_PATH sheaf_bin_to_private ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/sheaf)
configure_file(${CMAKE_CURRENT_LIST_DIR}/start.in start @ONLY)
install(PROGRAMS ${PROJECT_BINARY_DIR}/start TYPE BIN RENAME sheaf)

set(carried ${sheaf_runtime})
set(search_path $ORIGIN)
get_property(kokkos TARGET Kokkos::kokkoscore PROPERTY LOCATION)
foreach(library IN LISTS sheaf_externals kokkos)
  cmake_path(GET library PARENT_PATH folder)
  cmake_path(IS_PREFIX sheaf_deps "${folder}" NORMALIZE unpacked)
  if(unpacked)
    list(APPEND carried ${folder})
  elseif(IS_ABSOLUTE "${folder}" AND NOT folder IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
    list(APPEND search_path ${folder})
  endif()
endforeach()
set_property(TARGET sheaf_program PROPERTY INSTALL_RPATH ${search_path})
install(TARGETS sheaf_program DESTINATION ${private})

foreach(folder IN LISTS carried)
  file(GLOB libraries ${folder}/*.so.*)
  install(PROGRAMS ${libraries} DESTINATION ${private})
  install(DIRECTORY ${folder}/../../share/doc/ DESTINATION ${private}/notices FILES_MATCHING PATTERN copyright)
endforeach()

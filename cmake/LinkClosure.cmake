# sheaf_link_closure(TARGET): sets `sheaf_parts` to our own compiled targets that TARGET links, directly or not,
# and `sheaf_externals` to the other library files and linker flags, in an order that suits static libraries.
# Kokkos is left out.
function(sheaf_link_closure target)
  set(seen "")
  set(sheaf_parts "")
  set(sheaf_externals "")
  sheaf_visit_link(${target})
  return(PROPAGATE sheaf_parts sheaf_externals)
endfunction()

function(sheaf_visit_link item)
  string(REGEX REPLACE "^(\\$<LINK_ONLY:|\\$<TARGET_OBJECTS:)+([^<>]*)>+$" "\\2" item "${item}")
  # CMake marks with "::@" the links that were added from another folder.
  if(item IN_LIST seen OR item MATCHES "^(::@|Kokkos::(kokkos$|kokkoscore|all_libs))")
    return()
  endif()
  list(APPEND seen ${item})
  if(NOT TARGET ${item})
    list(PREPEND sheaf_externals ${item})
    return(PROPAGATE seen sheaf_externals)
  endif()

  get_property(type TARGET ${item} PROPERTY TYPE)
  get_property(imported TARGET ${item} PROPERTY IMPORTED)
  get_property(public TARGET ${item} PROPERTY INTERFACE_LINK_LIBRARIES)
  get_property(private TARGET ${item} PROPERTY LINK_LIBRARIES)
  get_property(objects TARGET ${item} PROPERTY SOURCES)
  list(FILTER objects INCLUDE REGEX "^\\$<TARGET_OBJECTS:")
  foreach(next IN LISTS public private objects)
    sheaf_visit_link("${next}")
  endforeach()

  if(type STREQUAL INTERFACE_LIBRARY)
    # It has no file of its own.
  elseif(imported)
    get_property(file TARGET ${item} PROPERTY LOCATION)
    list(PREPEND sheaf_externals ${file})
  else()
    list(APPEND sheaf_parts ${item})
  endif()
  return(PROPAGATE seen sheaf_parts sheaf_externals)
endfunction()

# sheaf_runtime_file(VARIABLE): if it names a shared library, makes it the file that programs load, such as
# libz.so.1. Unlike libz.so, that needs no development package; unlike libz.so.1.2.13, it survives an update.
function(sheaf_runtime_file variable)
  set(file ${${variable}})
  if(IS_ABSOLUTE "${file}" AND file MATCHES "\\.so[.0-9]*$" AND NOT file MATCHES "/stubs/")
    execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${file} OUTPUT_VARIABLE headers ERROR_QUIET)
    file(REAL_PATH ${file} file)
    cmake_path(GET file PARENT_PATH folder)
    if(headers MATCHES "SONAME +([^\n]+)")
      if(EXISTS ${folder}/${CMAKE_MATCH_1})
        set(${variable} ${folder}/${CMAKE_MATCH_1} PARENT_SCOPE)
      endif()
    endif()
  endif()
endfunction()

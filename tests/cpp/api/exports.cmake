# Script: LIBRARY must export exactly the functions of the C API, need only system libraries,
# and have no local static whose hidden lock a child of fork() could inherit.
cmake_minimum_required(VERSION 3.24)

file(READ ${SOURCE}/include/foveate/foveate.h header)
file(READ ${SOURCE}/include/foveate/sparse.h sparse_header)
string(APPEND header "${sparse_header}")
string(REGEX MATCHALL "\nFOVEATE_API [^(]+" declared "${header}")
list(TRANSFORM declared REPLACE ".* " "")
execute_process(COMMAND ${NM} --dynamic --defined-only ${LIBRARY}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^ \n]+\n" exported "${symbols}")
list(TRANSFORM exported STRIP)
list(SORT declared)
list(SORT exported)
if(NOT declared OR NOT exported STREQUAL declared)
  message(FATAL_ERROR "The headers declare ${declared}, but the library exports ${exported}")
endif()

execute_process(COMMAND ${NM} --dynamic --undefined-only ${LIBRARY}
  OUTPUT_VARIABLE imported COMMAND_ERROR_IS_FATAL ANY)
if(imported MATCHES __cxa_guard_acquire)
  message(FATAL_ERROR "A local static has a dynamic initialiser. Use Once, of problem/fork.hpp")
endif()

execute_process(COMMAND ${CMAKE_COMMAND} -E env LC_ALL=C ${READELF} --dynamic ${LIBRARY}
  OUTPUT_VARIABLE section COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "Shared library: \\[[^]]+\\]" needed "${section}")
if(NOT needed)
  message(FATAL_ERROR "Found no dependency at all in: ${section}")
endif()
list(FILTER needed EXCLUDE REGEX
  "\\[(ld-linux|lib(c|m|dl|pthread|gcc_s|stdc\\+\\+|c\\+\\+|g?omp|asan|ubsan|tsan)\\.so)")
if(needed)
  message(FATAL_ERROR "The library has unexpected dependencies: ${needed}")
endif()

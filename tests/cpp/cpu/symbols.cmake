# The linker keeps one copy of each inline function. If an object compiled for a wide instruction
# set offered a copy of a shared one, a narrower machine could end up running it. The same goes for
# code that runs when the library is loaded.
list(FILTER OBJECTS INCLUDE REGEX "/cpu/targets/")
if(NOT OBJECTS)
  message(FATAL_ERROR "Found no kernel objects")
endif()
foreach(object IN LISTS OBJECTS)
  cmake_path(GET object STEM target)
  execute_process(COMMAND ${NM} --defined-only ${object} OUTPUT_VARIABLE symbols
    COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "( [TW] |_GLOBAL__sub_I_[a-z_])[^\n]*" functions "${symbols}")
  string(LENGTH ${target} length)
  list(FILTER functions EXCLUDE REGEX "7foveate3cpu${length}${target}|__clang_call_terminate")
  if(functions)
    message(FATAL_ERROR "${target} defines functions outside its namespace: ${functions}")
  endif()
endforeach()

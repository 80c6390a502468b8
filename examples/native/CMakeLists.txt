# Two programs that use an installed Foveate. docs/ahead-of-time.md says how to build and run them.
cmake_minimum_required(VERSION 3.18)
project(foveate_examples LANGUAGES C CXX)

find_package(foveate 0.1 REQUIRED)
# Foveate doesn't need the toolkit. The examples use its runtime to allocate GPU memory.
find_package(CUDAToolkit QUIET)

add_executable(prefill prefill.c)
add_executable(decode decode.cpp)
target_compile_features(decode PRIVATE cxx_std_17)
foreach(program IN ITEMS prefill decode)
  target_link_libraries(${program} PRIVATE foveate::foveate)
  if(CUDAToolkit_FOUND)
    target_compile_definitions(${program} PRIVATE WITH_CUDA)
    target_link_libraries(${program} PRIVATE CUDA::cudart)
  endif()
endforeach()

target_sources(foveate_host PRIVATE
  c_api.cpp
  checked_plan.cpp
  classify_blocks.cpp
  full_edition.cpp
  mask_summary.cpp
  merge.cpp
  sparse.cpp
  sparse_planner.cpp
  system_report.cpp)
set_source_files_properties(c_api.cpp TARGET_DIRECTORY foveate_host
  PROPERTIES COMPILE_DEFINITIONS FOVEATE_VERSION="${PROJECT_VERSION}")
if(NOT FOVEATE_PYTHON)
  return()
endif()

# What the wheel carries for `foveate build`: a program that lists and compiles kernels, and the
# parts from which the user's compiler links a library.
add_executable(foveate_kernels tool.cpp)
find_package(OpenMP REQUIRED COMPONENTS CXX)
list(GET OpenMP_CXX_LIB_NAMES 0 openmp)
target_compile_definitions(foveate_kernels PRIVATE FOVEATE_OPENMP_LIBRARY="${openmp}")
add_library(foveate_overrides OBJECT embedded_edition.cpp without_cpu.cpp without_sparse.cpp)
set_property(TARGET foveate_overrides PROPERTY UNITY_BUILD OFF)  # each is linked by its own name
foreach(target IN ITEMS foveate_kernels foveate_overrides)
  target_link_libraries(${target} PRIVATE foveate_host)
  target_compile_options(${target} PRIVATE -Wall -Wextra)
endforeach()
add_dependencies(foveate_kernels foveate_overrides)

set(sdk DESTINATION foveate/_sdk COMPONENT python)
install(TARGETS foveate_kernels foveate_host RUNTIME ${sdk} ARCHIVE ${sdk})
install(FILES $<TARGET_OBJECTS:foveate_overrides> ${sdk})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/foveate/ ${sdk})

# One library stands in for both the driver and NVRTC. It answers to the driver's name, so it is
# never installed, and its folder must stay off the loader's path.
add_library(hopper_emulator SHARED
  runtime/barriers.cpp
  runtime/copies.cpp
  runtime/driver.cpp
  runtime/fiber.cpp
  runtime/grid.cpp
  runtime/hip.cpp
  runtime/mma.cpp
  runtime/nvrtc.cpp
  runtime/pairs.cpp
  runtime/wgmma.cpp)
set_target_properties(hopper_emulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_include_directories(hopper_emulator PRIVATE . ${PROJECT_SOURCE_DIR}/src
  ${PROJECT_SOURCE_DIR}/include)
# Fibers switch stacks behind the back of a hardware shadow stack.
target_compile_options(hopper_emulator PRIVATE -Wall -Wextra -O3 -march=native -fcf-protection=none)
target_link_libraries(hopper_emulator PRIVATE ${CMAKE_DL_LIBS})
set_property(SOURCE runtime/hip.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)  # redeclares the driver
set_property(SOURCE runtime/nvrtc.cpp PROPERTY COMPILE_DEFINITIONS
  HOST_COMPILER="${CMAKE_CXX_COMPILER}"
  DEVICE_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/device"
  EMULATOR_FILE="$<TARGET_SONAME_FILE:hopper_emulator>")

# Runs some of the C++ tests again, this time with their kernels. Further arguments are settings.
function(foveate_emulate name filter)
  add_test(NAME Emulator.${name} COMMAND foveate_tests --gtest_filter=${filter})
  set(library $<TARGET_SONAME_FILE:hopper_emulator>)
  set_tests_properties(Emulator.${name} PROPERTIES
    FAIL_REGULAR_EXPRESSION "Running 0 tests;SKIPPED"
    ENVIRONMENT "FOVEATE_EMULATED=1;FOVEATE_NVRTC=${library};${ARGN}"
    ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:hopper_emulator>)
endfunction()

foveate_emulate(RunsTheSmallKernels AppendKernel.*:MaskSummaryKernel.*:MergeKernel.*)
foveate_emulate(RunsGivenRules GivenRule.*/hopper:GivenRule.*/portable)
foveate_emulate(RunsGivenRulesOnAmd GivenRule.Reads*/portable FOVEATE_EMULATOR_AMD=gfx942
  FOVEATE_HIP=$<TARGET_SONAME_FILE:hopper_emulator> FOVEATE_CLANG=${CMAKE_CURRENT_SOURCE_DIR}/clang.py)
# `make test` takes the first of these, and `make test-emulator` all.
foreach(shard 0 1 2)
  foveate_emulate(RunsForwardConfigs/${shard} ForwardChoices.* GTEST_TOTAL_SHARDS=3
    GTEST_SHARD_INDEX=${shard})
endforeach()
set_tests_properties(Emulator.RunsForwardConfigs/1 Emulator.RunsForwardConfigs/2 PROPERTIES LABELS sweep)

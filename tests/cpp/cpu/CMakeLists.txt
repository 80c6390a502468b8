add_compile_options(-O1)  # for the reference and the emulations

# A program of its own, so that it can be cross-compiled and run without the other tests.
add_executable(foveate_cpu_tests
  cache_test.cpp case.cpp kernels_test.cpp plan_test.cpp reference.cpp rules_test.cpp variants.cpp
  vector_test.cpp)
target_link_libraries(foveate_cpu_tests PRIVATE foveate_host foveate_test_options GTest::gtest_main)
if(CMAKE_CROSSCOMPILING OR CMAKE_CXX_FLAGS MATCHES -fsanitize)
  target_compile_definitions(foveate_cpu_tests PRIVATE SLOW_RUNS)
endif()
gtest_discover_tests(foveate_cpu_tests DISCOVERY_MODE PRE_TEST)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(emulations emulated_avx512.cpp emulated_avx512_bf16.cpp emulated_amx.cpp)
  target_sources(foveate_cpu_tests PRIVATE ${emulations})
  set_source_files_properties(${emulations} PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;-Wno-psabi")

  # Sanitizers stop some inlining and add start-up code, in builds that are never shipped.
  if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
    add_test(NAME CpuKernels.KeepTheirInstructionsToThemselves
      COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<TARGET_OBJECTS:foveate_host>"
        -P ${CMAKE_CURRENT_SOURCE_DIR}/symbols.cmake)
  endif()
endif()

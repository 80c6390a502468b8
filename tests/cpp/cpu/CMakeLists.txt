target_sources(foveate_tests PRIVATE case.cpp reference.cpp variants.cpp)
set_source_files_properties(case.cpp reference.cpp TARGET_DIRECTORY foveate_tests
  PROPERTIES COMPILE_OPTIONS -O2)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(emulations emulated_avx512.cpp emulated_avx512_bf16.cpp emulated_amx.cpp)
  target_sources(foveate_tests PRIVATE ${emulations})
  set_source_files_properties(${emulations} TARGET_DIRECTORY foveate_tests
    PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;-Wno-psabi")
endif()

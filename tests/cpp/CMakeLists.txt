find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(foveate_tests ${sources})
target_include_directories(foveate_tests PRIVATE .)
target_compile_options(foveate_tests PRIVATE -Wall -Wextra -O1)
target_link_libraries(foveate_tests PRIVATE foveate_host GTest::gtest_main)
gtest_discover_tests(foveate_tests DISCOVERY_MODE PRE_TEST)

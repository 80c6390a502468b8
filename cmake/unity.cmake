# Most of a small file's compile time goes to the standard library's and GoogleTest's headers. With
# CMAKE_UNITY_BUILD, this compiles as one file the sources that share a target and a folder, so they
# must not share a private name. A source with options of its own stays apart.
function(foveate_group_sources directory)
  get_directory_property(targets DIRECTORY ${directory} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_property(sources TARGET ${target} PROPERTY SOURCES)
    list(FILTER sources INCLUDE REGEX "\\.cpp$")
    foreach(source IN LISTS sources)
      cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${directory} NORMALIZE)
      cmake_path(GET source PARENT_PATH folder)
      cmake_path(GET folder FILENAME group)
      set_property(SOURCE ${source} TARGET_DIRECTORY ${target} PROPERTY UNITY_GROUP ${group})
    endforeach()
    set_property(TARGET ${target} PROPERTY UNITY_BUILD_MODE GROUP)
  endforeach()

  get_directory_property(children DIRECTORY ${directory} SUBDIRECTORIES)
  foreach(child IN LISTS children)
    foveate_group_sources(${child})
  endforeach()
endfunction()

foveate_group_sources(${PROJECT_SOURCE_DIR})
# The Python package carries this archive, from which a linker takes or leaves whole files.
if(FOVEATE_PYTHON AND NOT FOVEATE_LINT_ONLY)
  set_property(TARGET foveate_host PROPERTY UNITY_BUILD OFF)
endif()

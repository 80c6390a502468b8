# Installs the C library, its headers and a package for find_package(foveate).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/foveate)
install(TARGETS foveate EXPORT foveate
  LIBRARY COMPONENT dev
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/foveate TYPE INCLUDE COMPONENT dev)
install(EXPORT foveate NAMESPACE foveate:: FILE foveate-config.cmake
  DESTINATION ${package_dir} COMPONENT dev)

# The API only grows, so any later release serves.
write_basic_package_version_file(foveate-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/foveate-config-version.cmake
  DESTINATION ${package_dir} COMPONENT dev)

# The package that `find_package(tapconv)` finds.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tapconv)
configure_file(cmake/tapconv-config.cmake.in tapconv-config.cmake @ONLY)
write_basic_package_version_file(tapconv-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS tapconv EXPORT tapconv-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/tapconv TYPE INCLUDE)
install(EXPORT tapconv-targets NAMESPACE tapconv:: DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/tapconv-config.cmake ${PROJECT_BINARY_DIR}/tapconv-config-version.cmake
  DESTINATION ${package_dir})

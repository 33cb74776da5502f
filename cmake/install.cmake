include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tensorduct)

install(TARGETS tensorduct_shared tensorduct_static EXPORT tensorduct)
install(TARGETS program)
install(FILES include/tensorduct.h TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(DIRECTORY docs/ TYPE DOC PATTERN "*.1" EXCLUDE)
install(FILES docs/tensorduct.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(EXPORT tensorduct NAMESPACE tensorduct:: FILE tensorduct-targets.cmake
        DESTINATION ${package_dir})

list(JOIN DUCT_MODULES " " modules)
configure_file(cmake/tensorduct-config.cmake.in tensorduct-config.cmake @ONLY)
write_basic_package_version_file(tensorduct-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tensorduct-config.cmake
              ${PROJECT_BINARY_DIR}/tensorduct-config-version.cmake DESTINATION ${package_dir})

# Relative to the file itself, so that `cmake --install --prefix` and a moved tree both work.
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/tensorduct.pc.in tensorduct.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tensorduct.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# Not python_add_library(USE_SABI), which needs CMake 3.26.
file(GLOB sources CONFIGURE_DEPENDS native/*.c)
add_library(_native MODULE ${sources})
set_target_properties(_native PROPERTIES PREFIX "" SUFFIX .abi3.so C_VISIBILITY_PRESET hidden)
target_link_libraries(_native PRIVATE Python::Module tensorduct::static)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

install(TARGETS _native LIBRARY DESTINATION tensorduct)
install(TARGETS program RUNTIME DESTINATION tensorduct/bin)

# `make wheel` bundles these libraries, so their licences go with them.
execute_process(COMMAND ${PROJECT_SOURCE_DIR}/scripts/list-licences ${DUCT_DEPENDENCIES_LINK_LIBRARIES}
                ${DUCT_BZIP2_LIBRARY} OUTPUT_VARIABLE notices ERROR_QUIET)
string(REGEX MATCHALL "[^\n]+" notices "${notices}")
foreach(notice ${notices})
  string(REGEX REPLACE ".*/([^/]+)/copyright" "\\1" package ${notice})
  get_filename_component(notice ${notice} REALPATH)
  install(FILES ${notice} DESTINATION ${SKBUILD_METADATA_DIR}/licenses RENAME ${package}.txt OPTIONAL)
endforeach()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
# An optional library has files that use it, and one that stands in for those.
foreach(optional uring isal curl)
  if(NOT optional IN_LIST DUCT_LACKING)
    list(FILTER sources EXCLUDE REGEX "/${optional}_absent\\.c$")
  endif()
endforeach()
foreach(lacking ${DUCT_LACKING})
  list(FILTER sources EXCLUDE REGEX "/(with_)?${lacking}\\.c$")
  string(TOUPPER ${lacking} name)
  set_property(SOURCE transform/chunk/absent.c APPEND PROPERTY COMPILE_DEFINITIONS DUCT_LACKS_${name})
endforeach()
if(curl IN_LIST DUCT_LACKING)
  list(FILTER sources EXCLUDE REGEX "/store/(http|services)/[^/]*$")
endif()
list(FILTER sources EXCLUDE REGEX "/transform/gpu/kernels/[^/]*$")
if(NOT kernels IN_LIST DUCT_LACKING)
  set(ptx ${PROJECT_BINARY_DIR}/kernels.ptx)
  add_ptx(${ptx})
  set_source_files_properties(memory/cuda/module.c PROPERTIES OBJECT_DEPENDS ${ptx}
                              COMPILE_DEFINITIONS "DUCT_PTX_FILE=\"${ptx}\"")
endif()
set(libraries PkgConfig::DUCT_DEPENDENCIES ${DUCT_BZIP2_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS} m)

add_library(tensorduct_objects OBJECT ${sources})
target_include_directories(tensorduct_objects PUBLIC ${PROJECT_SOURCE_DIR}/include .)
target_compile_options(tensorduct_objects PRIVATE -fvisibility=hidden -fno-lto)
target_link_libraries(tensorduct_objects PUBLIC ${libraries})

# Never unloaded, since its threads may outlive a dlclose.
add_library(tensorduct_shared SHARED $<TARGET_OBJECTS:tensorduct_objects>)
set(export_list ${CMAKE_CURRENT_SOURCE_DIR}/tensorduct.map)
target_link_options(tensorduct_shared PRIVATE LINKER:--version-script=${export_list}
                    LINKER:-z,nodelete)
set_target_properties(tensorduct_shared PROPERTIES EXPORT_NAME tensorduct SOVERSION 0
                      VERSION ${PROJECT_VERSION} LINK_DEPENDS ${export_list})

# Linked into one object first, so that our internal names cannot clash with a program's own.
add_custom_command(
  OUTPUT tensorduct.o
  COMMAND ${CMAKE_LINKER} -r -o tensorduct.o $<TARGET_OBJECTS:tensorduct_objects>
  COMMAND ${CMAKE_OBJCOPY} --localize-hidden tensorduct.o
  DEPENDS tensorduct_objects $<TARGET_OBJECTS:tensorduct_objects>
  COMMAND_EXPAND_LISTS VERBATIM)
add_library(tensorduct_static STATIC tensorduct.o)
set_target_properties(tensorduct_static PROPERTIES EXPORT_NAME static LINKER_LANGUAGE C)

foreach(library tensorduct_shared tensorduct_static)
  target_link_libraries(${library} PRIVATE ${libraries})
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                             $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME tensorduct
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                        ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endforeach()
add_library(tensorduct::tensorduct ALIAS tensorduct_shared)
add_library(tensorduct::static ALIAS tensorduct_static)

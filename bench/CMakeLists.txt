# Through an archive, it takes only the objects that it uses, and so needs none of the codecs.
add_library(internals STATIC $<TARGET_OBJECTS:tensorduct_objects>)
add_library(kernel_calls MODULE kernel_calls.c)
set_target_properties(kernel_calls PROPERTIES PREFIX "")
target_include_directories(kernel_calls PRIVATE ../include ../src)
target_link_libraries(kernel_calls PRIVATE internals Threads::Threads ${CMAKE_DL_LIBS} m)
target_link_options(kernel_calls PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)

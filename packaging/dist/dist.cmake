# With QUERN_BUNDLED, what is installed is the start of the archive that build.sh completes.

# The program takes the engine from libquern.so, so that the archive holds the kernels once.
get_target_property(program_libraries quern LINK_LIBRARIES)
set_target_properties(quern PROPERTIES LINK_LIBRARIES "quern_shared;${program_libraries}")
target_sources(quern PRIVATE ${CMAKE_CURRENT_LIST_DIR}/environment.c)

set(LIBRARY_DEPS_LDFLAGS "") # quern.pc lists them for libquern.a

# glibc before 2.34 has CUDA's timers and shared memory in a library of their own.
target_link_libraries(quern_shared PRIVATE rt)
target_link_options(quern_shared PRIVATE LINKER:--no-undefined)

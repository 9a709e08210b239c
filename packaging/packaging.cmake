# What `make install` and `make deb` hand over. The target `installable` builds all of it.
if(CMAKE_CROSSCOMPILING OR QUERN_PORTABLE)
  return()
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
include(packaging/libraries.cmake)
set(generated ${CMAKE_BINARY_DIR}/generated)

install(TARGETS quern)
set(libraries quern_shared)
if(QUERN_BUNDLED) # libquern.a would need the static libraries of the machine that built it
  include(packaging/dist/dist.cmake)
else()
  list(APPEND libraries quern_archive)
endif()
install(TARGETS ${libraries} EXPORT quern)
install(FILES include/quern.h TYPE INCLUDE)
install(FILES LICENSE TYPE DOC RENAME copyright)
install(FILES README.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC)
if(NOT APPLE)
  install(FILES deploy/quern@.service DESTINATION lib/systemd/system)
endif()

install(EXPORT quern NAMESPACE quern:: FILE quern-config.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/quern)
# The header only grows, so a program that asks for 0.1 can use this release.
write_basic_package_version_file(${generated}/quern-config-version.cmake
                                 COMPATIBILITY AnyNewerVersion)
install(FILES ${generated}/quern-config-version.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/quern)

# The prefix is chosen only when installing, so quern.pc finds everything from its own place.
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(TRANSFORM system_libraries PREPEND -l OUTPUT_VARIABLE system_flags)
list(JOIN LIBRARY_DEPS_LDFLAGS " " private_flags)
list(JOIN system_flags " " system_flags)
configure_file(packaging/quern.pc.in ${generated}/quern.pc @ONLY)
install(FILES ${generated}/quern.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# The manual page and the completions come from the program's own help.
set(described)
function(describe format file folder)
  set(writer ${CMAKE_SOURCE_DIR}/packaging/describe/${format}.awk)
  set(reader ${CMAKE_SOURCE_DIR}/packaging/describe/read_help.awk)
  add_custom_command(
    OUTPUT ${generated}/${file} DEPENDS quern ${reader} ${writer} VERBATIM
    COMMAND ${CMAKE_COMMAND} -E env QUERN=$<TARGET_FILE:quern> awk -f ${reader} -f ${writer}
            > ${generated}/${file})
  install(FILES ${generated}/${file} DESTINATION ${folder})
  set(described ${described} ${generated}/${file} PARENT_SCOPE)
endfunction()
describe(man quern.1 ${CMAKE_INSTALL_MANDIR}/man1)
describe(bash quern.bash ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
describe(zsh _quern ${CMAKE_INSTALL_DATADIR}/zsh/site-functions)
describe(fish quern.fish ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d)

add_custom_target(installable ALL DEPENDS ${described})
add_dependencies(installable quern ${libraries})

include(packaging/deb.cmake)

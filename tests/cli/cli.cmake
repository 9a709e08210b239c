add_executable(quern_warned tests/cli/warned.c $<TARGET_OBJECTS:quern>)
set_target_properties(quern_warned PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests)
get_target_property(program_libraries quern LINK_LIBRARIES)
target_link_libraries(quern_warned PRIVATE ${program_libraries})
target_link_options(quern_warned PRIVATE -Wl,--wrap=quern_engine_describe,--wrap=quern_engine_plan
                    -Wl,--wrap=quern_session_warning,--wrap=quern_session_next)
add_dependencies(quern_warned quern)

add_executable(quern_faulty tests/server/faulty.c $<TARGET_OBJECTS:quern>)
set_target_properties(quern_faulty PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests)
target_link_libraries(quern_faulty PRIVATE test_support ${program_libraries})
target_link_options(quern_faulty PRIVATE -Wl,--wrap=engine_open,--wrap=pread64)
add_dependencies(quern_faulty quern)

# Builds the examples against an installed Quern: cmake -S examples -B examples-build
cmake_minimum_required(VERSION 3.20)
project(quern_examples LANGUAGES C)

find_package(quern 1.0 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(JSON REQUIRED IMPORTED_TARGET json-c)

foreach(example generate image tools)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE quern::quern)
endforeach()
target_link_libraries(tools PRIVATE PkgConfig::JSON)

add_executable(sessions sessions.c)
if(TARGET quern::static) # the release archive has only the shared library
  target_link_libraries(sessions PRIVATE quern::static)
else()
  target_link_libraries(sessions PRIVATE quern::quern)
endif()

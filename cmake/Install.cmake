# What `cmake --install` puts in place, and the packages that CPack makes of it. Nothing that is installed holds
# an absolute path, so the prefix may be chosen at install time, and the tarball unpacked anywhere.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_sources ${PROJECT_SOURCE_DIR}/packaging)
set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/idem)

add_custom_command(
  OUTPUT idem.1
  COMMAND ${PROJECT_SOURCE_DIR}/scripts/man.sh $<TARGET_FILE:idem> ${PROJECT_BINARY_DIR}/idem.1
  DEPENDS idem ${PROJECT_SOURCE_DIR}/scripts/man.sh ${package_sources}/idem.1.in
  VERBATIM)
add_custom_target(idem_man ALL DEPENDS idem.1)

set(pc_directory ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
file(RELATIVE_PATH pc_to_includedir ${pc_directory} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${package_sources}/idem.pc.in idem.pc @ONLY)
write_basic_package_version_file(idem-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS idem)
install(TARGETS idem_shared EXPORT idem INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT idem NAMESPACE idem:: FILE idem-targets.cmake DESTINATION ${package_directory})
install(FILES ${package_sources}/idem-config.cmake ${PROJECT_BINARY_DIR}/idem-config-version.cmake
        DESTINATION ${package_directory})
install(FILES include/idem.h TYPE INCLUDE)
install(FILES ${PROJECT_BINARY_DIR}/idem.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(FILES ${PROJECT_BINARY_DIR}/idem.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES README.md CHANGELOG.md LICENSE TYPE DOC)
install(DIRECTORY docs examples TYPE DOC)

idem_install_notices(${CMAKE_INSTALL_DOCDIR})

set(CPACK_GENERATOR TGZ)
find_program(DPKG_SHLIBDEPS dpkg-shlibdeps)
if(DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/packages)
set(CPACK_PACKAGE_FILE_NAME idem-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The idem project")
set(CPACK_PACKAGE_VENDOR "${CPACK_PACKAGE_CONTACT}")
set(CPACK_PACKAGE_DESCRIPTION "idem runs Qwen's hybrid models on GPUs and the CPU. It reads long prompts fast, and gives
the same bits whatever the batch, the chunking or the cache. This package has the
command line, the HTTP server, and the C library with its header.")
set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_PRE_BUILD_SCRIPTS ${package_sources}/deb-depends.cmake)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libcurl4, ca-certificates") # loaded at run time, for downloads
set(CPACK_SOURCE_GENERATOR "")
include(CPack)

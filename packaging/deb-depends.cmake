# CPack runs this before it makes a package. Debian 12 asks for Jansson 2.14 whatever calls are used, and Ubuntu 22.04
# has 2.13, which has all that idem uses. dpkg-shlibdeps takes this file's word over Debian's.
if(CPACK_GENERATOR STREQUAL DEB)
  file(WRITE ${CPACK_TEMPORARY_DIRECTORY}/debian/shlibs.local "libjansson 4 libjansson4 (>= 2.13.1)\n")
endif()

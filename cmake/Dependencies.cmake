# Sets IDEM_STATIC_LIBRARIES, IDEM_CLI_LIBRARIES and IDEM_SERVER_LIBRARIES (archives where the system has
# them) and IDEM_SHARED_LIBRARIES. libcurl and the GPU drivers are loaded at run time.
find_package(Threads REQUIRED)

function(idem_find_libraries result prefer_static)
  set(found "")
  foreach(name ${ARGN})
    set(variable ${result}_${name})
    if(prefer_static)
      find_library(${variable} NAMES lib${name}.a ${name})
    else()
      find_library(${variable} NAMES ${name})
    endif()
    if(NOT ${variable})
      message(FATAL_ERROR "lib${name} is missing: `make deps` installs it on Debian and Ubuntu")
    endif()
    list(APPEND found ${${variable}})
  endforeach()
  set(${result} ${found} PARENT_SCOPE)
endfunction()

set(libraries jansson pcre2-8 utf8proc xxhash crypto png z)
idem_find_libraries(IDEM_STATIC_LIBRARIES ON ${libraries})
idem_find_libraries(IDEM_SHARED_LIBRARIES OFF ${libraries})
# The shared library holds these too: distributions differ in their sonames, and JPEG decoders in their pixels.
idem_find_libraries(decoders ON jpeg webpdemux webp gif)
list(APPEND IDEM_STATIC_LIBRARIES ${decoders})
list(APPEND IDEM_SHARED_LIBRARIES ${decoders})
idem_find_libraries(IDEM_CLI_LIBRARIES ON edit)
if(IDEM_CLI_LIBRARIES MATCHES "\\.a$")
  # An archive does not bring what it depends on.
  idem_find_libraries(IDEM_CLI_LIBRARIES ON edit tinfo bsd md)
endif()
idem_find_libraries(IDEM_SERVER_LIBRARIES ON event_extra event_pthreads event_core)
# Archives that come after ours need src/base/arc4random.c, and the linker does not look back for it.
list(APPEND IDEM_STATIC_LIBRARIES -Wl,--undefined=arc4random Threads::Threads ${CMAKE_DL_LIBS} m)
list(APPEND IDEM_SHARED_LIBRARIES Threads::Threads ${CMAKE_DL_LIBS} m)

# The executable holds code of the libraries that it links statically, so their notices go with it.
function(idem_install_notices destination)
  foreach(package libjansson-dev libpcre2-dev libutf8proc-dev libxxhash-dev libssl-dev libedit-dev libevent-dev
                  libncurses-dev libbsd-dev libmd-dev libjpeg62-turbo-dev libjpeg-turbo8-dev libpng-dev zlib1g-dev
                  libwebp-dev libgif-dev)
    get_filename_component(notice /usr/share/doc/${package}/copyright REALPATH)
    install(FILES ${notice} DESTINATION ${destination}/notices RENAME ${package} OPTIONAL)
  endforeach()
  if(IDEM_XGRAMMAR_FOLDER)
    install(DIRECTORY ${IDEM_XGRAMMAR_FOLDER}/notices DESTINATION ${destination})
  endif()
endfunction()

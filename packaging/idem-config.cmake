# find_package(idem) gives the target idem::idem.
include("${CMAKE_CURRENT_LIST_DIR}/idem-targets.cmake")

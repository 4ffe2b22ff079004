# What the wheel of idem-llm holds besides python/. A wheel has no links, so the library has one name.
set_target_properties(idem_shared PROPERTIES NO_SONAME ON)
install(TARGETS idem_shared DESTINATION idem_llm)
install(TARGETS idem DESTINATION ${SKBUILD_SCRIPTS_DIR})
idem_install_notices(${SKBUILD_METADATA_DIR}/licenses)

find_library(CMOCKA_LIBRARY cmocka REQUIRED)

add_library(test_support STATIC support/small_model.c)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC idem_static)

file(GLOB unit_sources CONFIGURE_DEPENDS unit/test_*.c)
foreach(source ${unit_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support ${CMOCKA_LIBRARY})
  add_test(NAME ${name} COMMAND ${name})
endforeach()
target_sources(test_cache PRIVATE unit/cache_rig.c)
target_sources(test_disk_cache PRIVATE unit/cache_rig.c)

add_executable(hub_fetch tools/hub_fetch.c)
target_link_libraries(hub_fetch PRIVATE idem_static)

add_executable(plan_model tools/plan_model.c)
target_link_libraries(plan_model PRIVATE idem_static)

add_executable(draft_logits tools/draft_logits.c)
target_link_libraries(draft_logits PRIVATE idem_static)

add_executable(image_patches tools/image_patches.c)
target_link_libraries(image_patches PRIVATE idem_static)

add_executable(decode_blocks tools/decode_blocks.c)
target_link_libraries(decode_blocks PRIVATE idem_static)

add_executable(example_score ../examples/score.c)
target_link_libraries(example_score PRIVATE idem_shared)

add_executable(example_chat ../examples/chat.c)
target_link_libraries(example_chat PRIVATE idem_shared)

add_subdirectory(emulator)
add_subdirectory(fuzz)

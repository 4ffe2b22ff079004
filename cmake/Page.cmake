# Lists the chat page's files for src/server/page/page.c, which embeds them. index.html is served at /, and the
# others under /page/.
set(page_directory ${PROJECT_SOURCE_DIR}/src/server/page/files)
set(page_type.html text/html)
set(page_type.css text/css)
set(page_type.js text/javascript)
set(page_type.svg image/svg+xml)
file(GLOB_RECURSE page_files CONFIGURE_DEPENDS ${page_directory}/*.html ${page_directory}/*.css
     ${page_directory}/*.js ${page_directory}/*.svg)

set(page_list "")
foreach(source ${page_files})
  file(RELATIVE_PATH name ${page_directory} ${source})
  get_filename_component(extension ${name} LAST_EXT)
  string(MAKE_C_IDENTIFIER ${name} identifier)
  string(REPLACE /page/index.html / url /page/${name})
  string(APPEND page_list "PAGE_FILE(${identifier}, \"${url}\", \"${page_type${extension}}\", \"${source}\")\n")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/page/server/page/page_files.inc CONTENT "${page_list}")

set_source_files_properties(
  src/server/page/page.c PROPERTIES
  OBJECT_DEPENDS "${page_files}"
  INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/page)

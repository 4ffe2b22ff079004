#include "server/page/page.h"

#include <event2/http.h>
#include <string.h>

/* The page reaches this server alone and cannot be framed. With no trusted types, the browser also refuses
 * every call that would parse a string as HTML. */
static const char POLICY[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

struct page_file {
    struct route route; /* first, so that one pointer is both */
    const char *content_type;
    const char *start, *end;
};

static idem_status send_file(struct exchange *exchange, idem_error *err) {
    (void)err;
    const struct page_file *file = (const struct page_file *)exchange->route;
    exchange->content_type = file->content_type;
    buffer_append(&exchange->out, file->start, (size_t)(file->end - file->start));
    return IDEM_OK;
}

/* cmake/Page.cmake writes the list. */
#define PAGE_FILE(name, url, type, source)                                                                   \
    __asm__(".pushsection .rodata\npage_start_" #name ":\n.incbin \"" source "\"\n"                          \
            "page_end_" #name ":\n.popsection");                                                             \
    __attribute__((visibility("hidden"))) extern const char page_start_##name[], page_end_##name[];
#include "server/page/page_files.inc"
#undef PAGE_FILE

#define PAGE_FILE(name, url, type, source)                                                                   \
    {{"GET", url, send_file, .is_public = true}, type "; charset=utf-8", page_start_##name, page_end_##name},
static const struct page_file FILES[] = {
#include "server/page/page_files.inc"
};

const struct route *page_find_route(const char *path) {
    for (size_t i = 0; i < COUNT_OF(FILES); i++)
        if (strcmp(FILES[i].route.path, path) == 0) return &FILES[i].route;
    return NULL;
}

void page_add_headers(const struct route *route, struct evhttp_request *request) {
    if (route->answer != send_file) return;
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Content-Security-Policy", POLICY);
    evhttp_add_header(headers, "X-Content-Type-Options", "nosniff");
    /* Else a browser looks up the host of each link in a reply, and a host's name can carry a secret. */
    evhttp_add_header(headers, "X-DNS-Prefetch-Control", "off");
}

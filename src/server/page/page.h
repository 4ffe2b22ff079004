/* The chat page: the contents of files/, embedded in the executable. They need no API key, since they hold
 * nothing of the model or of its users. */
#ifndef IDEM_SERVER_PAGE_PAGE_H
#define IDEM_SERVER_PAGE_PAGE_H

#include "server/http/exchange.h"

/* NULL unless the path is that of one of the page's files. */
const struct route *page_find_route(const char *path);
/* If the route is one of those, gives the reply the headers that confine the page. */
void page_add_headers(const struct route *route, struct evhttp_request *request);

#endif

#include "hub/api.h"

#include <jansson.h>
#include <string.h>

#include "hub/http.h"

enum { MAX_REPLY_MIB = 16, MAX_PAGES = 200 };

struct reply {
    const struct repo *repo;
    struct buffer text;
};

struct page {
    json_t *json; /* NULL if the reply is not JSON */
    bool not_found;
};

static idem_status fail_not_the_hub(const struct repo *repo, const char *expected, idem_error *err) {
    return FAIL(err, IDEM_ERR_NETWORK, "%s: the hub's reply is not %s; check HF_ENDPOINT and any proxy",
                repo->id, expected);
}

static idem_status on_body(void *user, const char *bytes, size_t n_bytes, idem_error *err) {
    struct reply *reply = user;
    if (reply->text.size + n_bytes > (size_t)MAX_REPLY_MIB << 20)
        return FAIL(err, IDEM_ERR_NETWORK, "%s: the hub's reply is over %d MiB", reply->repo->id,
                    MAX_REPLY_MIB);
    buffer_append(&reply->text, bytes, n_bytes);
    return reply->text.failed ? FAIL_NO_MEMORY(err, "the hub's reply") : IDEM_OK;
}

/* Gets *url, then sets it to the next page's address or empties it. */
static idem_status get_page(const struct repo *repo, struct buffer *url, size_t flags, struct page *page,
                            idem_error *err) {
    *page = (struct page){0};
    if (url->failed) return FAIL_NO_MEMORY(err, "an address");
    struct reply reply = {.repo = repo};
    struct buffer next = {0};
    struct http_request request = {.url = url->data,
                                   .what = repo->id,
                                   .is_hurried = repo->has_fallback,
                                   .on_body = on_body,
                                   .user = &reply,
                                   .next_page = &next};
    idem_status status = http_get(repo->http, &request, err);
    if (status == IDEM_OK && next.failed) status = FAIL_NO_MEMORY(err, "an address");
    if (status == IDEM_OK) page->json = json_loadb(reply.text.data, reply.text.size, flags, NULL);
    page->not_found = request.code == 404;
    buffer_free(&reply.text);
    buffer_free(url);
    *url = next;
    return status;
}

static const char *text_of(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

static idem_status get_commit(const struct repo *repo, struct listing *listing, idem_error *err) {
    struct buffer url = {0};
    buffer_printf(&url, "%s/api/models/%s/revision/main", repo->settings.endpoint, repo->id);
    struct page page;
    /* The reply quotes the model's own files, with whatever numbers and strings they hold. */
    idem_status status = get_page(repo, &url, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &page, err);
    if (status == IDEM_OK && !listing_set_commit(listing, text_of(page.json, "sha")))
        status = fail_not_the_hub(repo, "a commit", err);
    json_decref(page.json);
    buffer_free(&url);
    return status;
}

/* The hub names the commit of a file on main in a header, whether or not the file exists. */
static bool get_served_commit(const struct repo *repo, struct listing *listing) {
    struct buffer url = {0}, commit = {0};
    buffer_printf(&url, "%s/%s/resolve/main/config.json", repo->settings.endpoint, repo->id);
    struct reply reply = {.repo = repo};
    struct http_request request = {.url = url.data,
                                   .what = repo->id,
                                   .is_hurried = repo->has_fallback,
                                   .on_body = on_body,
                                   .user = &reply,
                                   .commit = &commit};
    idem_error ignored;
    if (!url.failed) (void)http_get(repo->http, &request, &ignored);
    bool found = !commit.failed && listing_set_commit(listing, commit.data);
    buffer_free(&reply.text);
    buffer_free(&commit);
    buffer_free(&url);
    return found;
}

static idem_status add_file(const struct repo *repo, const json_t *item, struct listing *listing,
                            idem_error *err) {
    const json_t *size = json_object_get(item, "size");
    struct listing_entry entry = {.path = text_of(item, "path"),
                                  .size = json_is_integer(size) ? json_integer_value(size) : -1,
                                  .git_sha1 = text_of(item, "oid"),
                                  .sha256 = text_of(json_object_get(item, "lfs"), "oid"),
                                  .xet_hash = text_of(item, "xetHash")};
    if (!entry.git_sha1) return fail_not_the_hub(repo, "a list of files", err);
    /* A gated repository shows its files to all, with asterisks for the hashes. */
    if (entry.sha256 && entry.sha256[0] == '*')
        return FAIL(err, IDEM_ERR_NETWORK,
                    "%s: the model is gated; accept its terms on its page and set HF_TOKEN", repo->id);
    return listing_add(listing, &entry, repo->id, err);
}

static idem_status add_page(const struct repo *repo, const json_t *page, struct listing *listing,
                            idem_error *err) {
    if (!json_is_array(page)) return fail_not_the_hub(repo, "a list of files", err);
    for (size_t i = 0; i < json_array_size(page); i++) {
        const json_t *item = json_array_get(page, i);
        const char *type = text_of(item, "type");
        if (type && !strcmp(type, "file")) TRY(add_file(repo, item, listing, err));
    }
    return IDEM_OK;
}

static idem_status list_commit(const struct repo *repo, struct listing *listing, bool *not_found,
                               idem_error *err) {
    struct buffer url = {0};
    buffer_printf(&url, "%s/api/models/%s/tree/%s?recursive=true&expand=false", repo->settings.endpoint,
                  repo->id, listing->commit);
    idem_status status;
    int n_pages = 0;
    do {
        struct page page;
        status = get_page(repo, &url, 0, &page, err);
        if (status == IDEM_OK) status = add_page(repo, page.json, listing, err);
        *not_found = page.not_found;
        json_decref(page.json);
    } while (status == IDEM_OK && url.size && ++n_pages < MAX_PAGES);
    if (status == IDEM_OK && url.size)
        status = FAIL(err, IDEM_ERR_NETWORK, "%s: the list of files has over %d pages", repo->id, MAX_PAGES);
    buffer_free(&url);
    return status;
}

idem_status api_list(const struct repo *repo, struct listing *listing, idem_error *err) {
    TRY(get_commit(repo, listing, err));
    bool not_found;
    idem_status status = list_commit(repo, listing, &not_found, err);
    /* A mirror may name one commit as the head of main, and hold the files of another. */
    if (not_found && get_served_commit(repo, listing)) {
        listing_free(listing);
        status = list_commit(repo, listing, &not_found, err);
    }
    if (!not_found) return status;
    return FAIL(
        err, IDEM_ERR_NETWORK,
        "%s: the hub knows the model but has no list of its files; check HF_ENDPOINT, or try again later",
        repo->id);
}

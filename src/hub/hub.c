#include "hub/hub.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hub/api.h"
#include "hub/cache.h"
#include "hub/choose.h"
#include "hub/http.h"

/* ---- Names ---- */

/* The length of the owner or repository name that starts `text`; 0 if it breaks the hub's rules. */
static size_t name_part_length(const char *text) {
    size_t n_bytes = strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.");
    if (n_bytes == 0 || n_bytes > MAX_NAME_PART || strchr("-.", text[0]) || strchr("-.", text[n_bytes - 1]))
        return 0;
    return memmem(text, n_bytes, "--", 2) || memmem(text, n_bytes, "..", 2) ? 0 : n_bytes;
}

bool hub_is_name(const char *text) {
    size_t n_owner = name_part_length(text);
    if (!n_owner || text[n_owner] != '/') return false;
    const char *name = text + n_owner + 1;
    size_t n_name = name_part_length(name);
    if (!n_name) return false;
    if (name[n_name] == ':') return name[n_name + 1] != '\0';
    const char *extension = strrchr(name, '.');
    return !name[n_name] && !(extension && !strcmp(extension, ".gguf"));
}

static void set_name(struct repo *repo, const char *name) {
    int n_owner = (int)strcspn(name, "/"), n_id = (int)strcspn(name, ":");
    snprintf(repo->id, sizeof repo->id, "%.*s", n_id, name);
    snprintf(repo->folder, sizeof repo->folder, "models--%.*s--%.*s", n_owner, name, n_id - n_owner - 1,
             name + n_owner + 1);
    repo->tag = name[n_id] ? name + n_id + 1 : NULL;
}

/* ---- Fetching ---- */

/* Sees to it that the model is whole in the listing's snapshot, and gives its path. */
static idem_status gather(const struct repo *repo, const struct listing *listing, char path[PATH_MAX],
                          idem_error *err) {
    struct choice choice;
    TRY(choose_model(listing, repo->id, repo->tag, &choice, err));
    for (size_t i = 0; i < choice.n_files; i++) {
        TRY(cache_provide(repo, listing, choice.files[i], err));
        if (choice.files[i] != choice.index) continue;
        TRY(cache_path(repo, listing, choice.index, path, err));
        TRY(choose_shards(listing, repo->id, path, &choice, err));
    }
    return cache_path(repo, listing, choice.is_gguf ? choice.files[0] : NULL, path, err);
}

/* Does the snapshot of this commit hold the model? Without its listing, only the files that are there can
 * tell, and they cannot tell that a tokenizer is missing: that is a last resort. */
static bool find_in_snapshot(const struct repo *repo, struct listing *listing, bool last_resort,
                             char path[PATH_MAX]) {
    bool listed = cache_read_tree(repo, listing) || (last_resort && cache_scan_snapshot(repo, listing));
    bool found = listed && gather(repo, listing, path, NULL) == IDEM_OK;
    listing_free(listing);
    return found;
}

static bool find_in_cache(const struct repo *repo, bool last_resort, char path[PATH_MAX]) {
    struct listing current = {0}, other = {0};
    if (cache_read_ref(repo, &current) && find_in_snapshot(repo, &current, last_resort, path)) return true;
    /* Fetching another tag may have moved the ref on. */
    while (last_resort && cache_next_snapshot(repo, &other))
        if (find_in_snapshot(repo, &other, true, path)) return true;
    return false;
}

static idem_status list_online(struct repo *repo, struct listing *listing, idem_error *err) {
    if (repo->settings.offline)
        return FAIL(err, IDEM_ERR_NETWORK,
                    "%s%s%s: not all of it is in %s, and HF_HUB_OFFLINE forbids downloading it", repo->id,
                    repo->tag ? ":" : "", repo->tag ? repo->tag : "", repo->settings.cache);
    TRY(http_open(&repo->settings, &repo->http, err));
    return api_list(repo, listing, err);
}

static idem_status fetch_listed(const struct repo *repo, const struct listing *listing, char path[PATH_MAX],
                                idem_error *err) {
    /* The listing goes first, to show what a cut download lacks, and the ref last, when there is a model. */
    TRY(cache_write_tree(repo, listing, err));
    TRY(gather(repo, listing, path, err));
    return cache_write_ref(repo, listing, err);
}

static idem_status fetch(struct repo *repo, char path[PATH_MAX], idem_error *err) {
    if (find_in_cache(repo, false, path)) return IDEM_OK;
    struct listing listing = {0};
    idem_status status = list_online(repo, &listing, err);
    bool unreachable = status == IDEM_ERR_NETWORK;
    if (status == IDEM_OK) status = fetch_listed(repo, &listing, path, err);
    listing_free(&listing);
    http_close(repo->http);
    repo->http = NULL;
    /* IDEM_ERR_IO: the cache may be another user's, or mounted read-only. */
    if ((unreachable || status == IDEM_ERR_IO) && find_in_cache(repo, true, path)) return IDEM_OK;
    return status;
}

idem_status hub_fetch(const char *name, const idem_model_options *options, char **path, idem_error *err) {
    *path = NULL;
    if (!hub_is_name(name))
        return FAIL(err, IDEM_ERR_ARGUMENT, "'%s' is not a hub name, which is owner/repo or owner/repo:TAG",
                    name);
    struct repo repo = {0};
    if (options) repo.options = *options;
    set_name(&repo, name);
    TRY(hub_settings_read(&repo.settings, err));
    char found[PATH_MAX];
    TRY(fetch(&repo, found, err));
    *path = strdup(found);
    return *path ? IDEM_OK : FAIL_NO_MEMORY(err, "a path");
}

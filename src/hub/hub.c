#include "hub/hub.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hub/api.h"
#include "hub/cache.h"
#include "hub/choose.h"
#include "hub/disk.h"
#include "hub/http.h"
#include "hub/notify.h"
#include "hub/sides.h"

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
        if (is_spare_file(choice.files[i]) && !repo->http) continue;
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

/* Fetching another tag may have moved the ref on. Of the snapshots that hold the model, this takes the one
 * that got it last. */
static bool find_in_any_snapshot(const struct repo *repo, char path[PATH_MAX]) {
    struct listing listing = {0};
    double newest = -INFINITY;
    while (cache_next_snapshot(repo, &listing)) {
        char candidate[PATH_MAX];
        if (!find_in_snapshot(repo, &listing, true, candidate)) continue;
        double changed = disk_change_time(candidate);
        if (changed > newest) memcpy(path, candidate, PATH_MAX);
        newest = MAX(newest, changed);
    }
    return newest > -INFINITY;
}

/* Fetches the head of the main branch. Sets *answered if the hub listed its files. */
static idem_status update(struct repo *repo, bool *answered, char path[PATH_MAX], idem_error *err) {
    struct listing listing = {0};
    idem_status status = http_open(&repo->settings, &repo->options, &repo->http, err);
    if (status == IDEM_OK) status = api_list(repo, &listing, err);
    *answered = status != IDEM_ERR_NETWORK;
    bool listed = status == IDEM_OK;
    /* The listing goes first, to show what a cut download lacks, and the ref last, when there is a model. */
    if (status == IDEM_OK) status = cache_write_tree(repo, &listing, err);
    if (status == IDEM_OK) status = gather(repo, &listing, path, err);
    if (status == IDEM_OK) status = cache_write_ref(repo, &listing, err);
    http_close(repo->http);
    repo->http = NULL;
    /* If only the listing or the ref could not be written, the model is still the right one. */
    if (listed && status == IDEM_ERR_IO && gather(repo, &listing, path, NULL) == IDEM_OK) status = IDEM_OK;
    listing_free(&listing);
    return status;
}

static idem_status fetch(struct repo *repo, char path[PATH_MAX], idem_error *err) {
    struct listing current = {0};
    bool has_ref = cache_read_ref(repo, &current);
    if (has_ref && find_in_snapshot(repo, &current, false, path)) return IDEM_OK;

    char cached[PATH_MAX];
    bool is_cached =
        (has_ref && find_in_snapshot(repo, &current, true, cached)) || find_in_any_snapshot(repo, cached);
    if (repo->settings.offline && !is_cached)
        return FAIL(err, IDEM_ERR_NETWORK,
                    "%s%s%s: not all of it is in %s, and HF_HUB_OFFLINE forbids downloading it", repo->id,
                    repo->tag ? ":" : "", repo->tag ? repo->tag : "", repo->settings.cache);
    if (!repo->settings.offline) {
        /* Deleting the ref asks for an update, and then no snapshot may stand in for one that fails. */
        repo->has_fallback = is_cached && has_ref;
        bool answered;
        idem_error cause;
        idem_status status = update(repo, &answered, path, &cause);
        if (status == IDEM_OK) return IDEM_OK;
        bool cannot_update = !answered || (status == IDEM_ERR_IO && cache_is_read_only(repo));
        if (!repo->has_fallback || !cannot_update)
            return FAIL(err, status, "%s%s", cause.message,
                        is_cached ? " (HF_HUB_OFFLINE=1 uses the earlier copy in the cache)" : "");
        hub_notify(&repo->options, "using the copy in the cache, as it cannot be checked: %s", cause.message);
    }
    memcpy(path, cached, PATH_MAX);
    return IDEM_OK;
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

/* ---- Side files ---- */

/* It comes from the model's own snapshot, however far the hub has moved on. */
static idem_status fetch_side(struct repo *repo, struct listing *listing, const char *model_path,
                              enum side_file kind, char path[PATH_MAX], idem_error *err) {
    TRY(hub_settings_read(&repo->settings, err));
    TRY(cache_path(repo, listing, NULL, path, err));
    char commit[SHA1_DIGITS + 1];
    snprintf(commit, sizeof commit, "%s", model_path + strlen(path));
    path[0] = '\0';
    if (!listing_set_commit(listing, commit)) return IDEM_OK;
    if (!cache_read_tree(repo, listing)) cache_scan_snapshot(repo, listing);
    const struct hub_file *file = choose_side(listing, model_path, kind, true);
    if (!file) return IDEM_OK;
    if (cache_provide(repo, listing, file, NULL) != IDEM_OK) {
        if (repo->settings.offline)
            return FAIL(err, IDEM_ERR_NETWORK,
                        "%s: %s is not in the cache, and HF_HUB_OFFLINE forbids downloading it", repo->id,
                        file->path);
        repo->has_fallback = true;
        TRY(http_open(&repo->settings, &repo->options, &repo->http, err));
        TRY(cache_provide(repo, listing, file, err));
    }
    return cache_path(repo, listing, file, path, err);
}

static idem_status find_local_side(struct listing *listing, const char *model_path, enum side_file kind,
                                   char path[PATH_MAX], idem_error *err) {
    const char *slash = strrchr(model_path, '/');
    char folder[PATH_MAX], drafts[PATH_MAX];
    TRY(disk_path(folder, err, "%.*s", slash ? (int)(slash - model_path) : 1, slash ? model_path : "."));
    TRY(disk_path(drafts, err, "%s/MTP", folder));
    cache_scan_folder(folder, strlen(folder) + 1, 0, listing);
    if (kind == SIDE_DRAFT) cache_scan_folder(drafts, strlen(folder) + 1, 0, listing);
    const struct hub_file *file = choose_side(listing, model_path, kind, false);
    return file ? disk_path(path, err, "%s/%s", folder, file->path) : IDEM_OK;
}

idem_status hub_find_side(const char *name, const char *model_path, enum side_file kind,
                          const idem_model_options *options, char **path, idem_error *err) {
    *path = NULL;
    struct repo repo = {.options = *options};
    struct listing listing = {0};
    char found[PATH_MAX] = "";
    if (name) set_name(&repo, name);
    idem_status status = name ? fetch_side(&repo, &listing, model_path, kind, found, err)
                              : find_local_side(&listing, model_path, kind, found, err);
    http_close(repo.http);
    listing_free(&listing);
    if (status != IDEM_OK || !found[0]) return status;
    *path = strdup(found);
    return *path ? IDEM_OK : FAIL_NO_MEMORY(err, "a path");
}

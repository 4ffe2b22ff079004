#include "hub/choose.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "formats/safetensors.h"
#include "hub/gguf_name.h"

#define DEFAULT_TAG "Q8_0"

enum { MAX_LISTED_BYTES = 400 /* of the tags in a message, which has room for two names besides */ };

static idem_status add(const struct listing *listing, const char *repo_id, const char *path,
                       struct choice *choice, idem_error *err) {
    for (size_t i = 0; i < choice->n_files; i++)
        if (!strcmp(choice->files[i]->path, path)) return IDEM_OK;
    const struct hub_file *file = listing_find(listing, path);
    if (!file)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: the model needs '%s', which is not there", repo_id, path);
    if (choice->n_files == MAX_CHOSEN_FILES)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: the model has over %d files", repo_id, MAX_CHOSEN_FILES);
    choice->files[choice->n_files++] = file;
    return IDEM_OK;
}

/* ---- GGUF ---- */

/* The GGUF models of a repository. */
struct catalog {
    const char *repo_id;
    struct gguf_name *models;
    size_t n_models;
    /* If every name has a word such as "draft", that is only what the model is called. */
    bool has_drafters;
};

/* The caller frees catalog->models, after a failure too. */
static idem_status make_catalog(const struct listing *listing, struct catalog *catalog, idem_error *err) {
    catalog->models = malloc((listing->n_files + 1) * sizeof *catalog->models);
    if (!catalog->models) return FAIL_NO_MEMORY(err, "a list of files");
    for (size_t i = 0; i < listing->n_files; i++) {
        struct gguf_name *name = &catalog->models[catalog->n_models];
        if (!gguf_name_parse(&listing->files[i], name)) continue;
        catalog->has_drafters |= !name->names_drafter;
        catalog->n_models++;
    }
    return IDEM_OK;
}

static bool is_drafter(const struct catalog *catalog, const struct gguf_name *name) {
    return catalog->has_drafters && name->names_drafter;
}

/* The best answer to a tag is chosen; 0 is none. All models answer to NULL, and a drafter only to its path.
 */
static int rank_of(const struct catalog *catalog, const struct gguf_name *name, const char *tag) {
    enum tag_match match = tag ? gguf_name_match(name, tag) : MATCHES_WORDS;
    if (match == MATCHES_NOT || (match != MATCHES_PATH && is_drafter(catalog, name))) return 0;
    return 2 * (int)match + !name->in_mtp_folder;
}

struct matches {
    int rank; /* the best */
    size_t count;
    const struct gguf_name *name; /* one of them */
};

static struct matches find_matches(const struct catalog *catalog, const char *tag) {
    struct matches best = {0};
    for (size_t i = 0; i < catalog->n_models; i++) {
        int rank = rank_of(catalog, &catalog->models[i], tag);
        if (rank > best.rank) best = (struct matches){.rank = rank, .name = &catalog->models[i]};
        if (rank && rank == best.rank) best.count++;
    }
    return best;
}

/* Appends the shortest tag that chooses this model: its type, with as many words before it as that takes, or
 * else its path. */
static void append_tag(const struct catalog *catalog, const struct gguf_name *name, struct buffer *out) {
    for (size_t n_before = 0; n_before <= name->type_start; n_before++) {
        size_t start = name->type_start - n_before;
        if (start && !strchr(WORD_BREAKS, name->stem[start - 1])) continue;
        char tag[sizeof name->stem];
        snprintf(tag, sizeof tag, "%.*s", (int)(name->type_end - start), name->stem + start);
        struct matches found = find_matches(catalog, tag);
        if (found.count != 1 || found.name != name) continue;
        buffer_printf(out, " %s", tag);
        return;
    }
    buffer_printf(out, " %s", name->file->path);
}

/* Says what to write instead: the tags of the models that tie for `tag`, or else those of all. */
static idem_status fail_with_tags(const struct catalog *catalog, const char *tag, idem_error *err) {
    const char *tied_tag = tag && find_matches(catalog, tag).count ? tag : NULL;
    struct matches tied = find_matches(catalog, tied_tag);
    struct buffer tags = {0};
    size_t n_listed = 0;
    for (size_t i = 0; i < catalog->n_models && tags.size < MAX_LISTED_BYTES && !tags.failed; i++) {
        if (rank_of(catalog, &catalog->models[i], tied_tag) != tied.rank) continue;
        append_tag(catalog, &catalog->models[i], &tags);
        n_listed++;
    }
    if (n_listed < tied.count) buffer_printf(&tags, " (and %zu more)", tied.count - n_listed);
    const char *list = tags.data ? tags.data : "", *repo_id = catalog->repo_id;
    if (tag)
        error_set(err, IDEM_ERR_ARGUMENT, "%s: %s the tag '%s'; write %s:TAG with one of:%s", repo_id,
                  tied_tag ? "several models have" : "no model has", tag, repo_id, list);
    else
        error_set(err, IDEM_ERR_ARGUMENT, "%s: it has several models; write %s:TAG with one of:%s", repo_id,
                  repo_id, list);
    buffer_free(&tags);
    return IDEM_ERR_ARGUMENT;
}

static idem_status add_gguf(const struct listing *listing, const char *repo_id, const struct gguf_name *name,
                            struct choice *choice, idem_error *err) {
    const char *first = name->file->path;
    choice->is_gguf = true;
    TRY(add(listing, repo_id, first, choice, err));
    for (int part = 2; part <= name->n_parts; part++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%.*s-%05d-of-%05d.gguf", (int)(name->part_suffix - first), first, part,
                 name->n_parts);
        TRY(add(listing, repo_id, path, choice, err));
    }
    return IDEM_OK;
}

static idem_status pick_gguf(const struct catalog *catalog, const char *tag, const struct gguf_name **name,
                             idem_error *err) {
    struct matches all = find_matches(catalog, NULL);
    if (!all.count && tag)
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "%s: it has no GGUF model for the tag '%s' to choose; leave the tag out",
                    catalog->repo_id, tag);
    if (!all.count)
        return FAIL(
            err, IDEM_ERR_UNSUPPORTED,
            "%s: it has neither config.json with model.safetensors (whole or sharded) nor a GGUF model",
            catalog->repo_id);
    struct matches found = find_matches(catalog, tag ? tag : DEFAULT_TAG);
    bool is_doubtful = found.count != 1 || (found.name->in_mtp_folder && !all.name->in_mtp_folder);
    if (!tag && is_doubtful) found = all;
    if (found.count != 1) return fail_with_tags(catalog, tag, err);
    *name = found.name;
    return IDEM_OK;
}

static idem_status choose_gguf(const struct listing *listing, const char *repo_id, const char *tag,
                               struct choice *choice, idem_error *err) {
    struct catalog catalog = {.repo_id = repo_id};
    const struct gguf_name *name = NULL;
    idem_status status = make_catalog(listing, &catalog, err);
    if (status == IDEM_OK) status = pick_gguf(&catalog, tag, &name, err);
    if (status == IDEM_OK) status = add_gguf(listing, repo_id, name, choice, err);
    free(catalog.models);
    return status;
}

/* ---- Safetensors ---- */

static const char *const SMALL_FILES[] = {
    "config.json",         "generation_config.json", "tokenizer.json",       "tokenizer_config.json",
    "chat_template.jinja", "open_jev_export.json",   "hadamard_packing.json"};
static const char *const SPARE_FILES[] = {"adapter_config.json", "1_Pooling/config.json",
                                          "2_Dense/config.json", "preprocessor_config.json",
                                          "processor_config.json"};

bool is_spare_file(const struct hub_file *file) {
    for (size_t i = 0; i < COUNT_OF(SPARE_FILES); i++)
        if (!strcmp(file->path, SPARE_FILES[i])) return true;
    return false;
}

static idem_status add_listed(const struct listing *listing, const char *repo_id, const char *const *paths,
                              size_t n_paths, struct choice *choice, idem_error *err) {
    for (size_t i = 0; i < n_paths; i++)
        if (listing_find(listing, paths[i])) TRY(add(listing, repo_id, paths[i], choice, err));
    return IDEM_OK;
}

idem_status choose_model(const struct listing *listing, const char *repo_id, const char *tag,
                         struct choice *choice, idem_error *err) {
    *choice = (struct choice){0};
    const struct hub_file *whole = listing_find(listing, "model.safetensors");
    const struct hub_file *index = listing_find(listing, "model.safetensors.index.json");
    if (tag || !listing_find(listing, "config.json") || (!whole && !index))
        return choose_gguf(listing, repo_id, tag, choice, err);
    TRY(add_listed(listing, repo_id, SMALL_FILES, COUNT_OF(SMALL_FILES), choice, err));
    TRY(add_listed(listing, repo_id, SPARE_FILES, COUNT_OF(SPARE_FILES), choice, err));
    if (whole) return add(listing, repo_id, whole->path, choice, err);
    choice->index = index;
    return add(listing, repo_id, index->path, choice, err);
}

idem_status choose_shards(const struct listing *listing, const char *repo_id, const char *index_path,
                          struct choice *choice, idem_error *err) {
    json_t *shards;
    idem_status status = safetensors_read_index(index_path, &shards, err);
    for (void *at = json_object_iter(shards); at && status == IDEM_OK; at = json_object_iter_next(shards, at))
        status = add(listing, repo_id, json_object_iter_key(at), choice, err);
    json_decref(shards);
    return status;
}

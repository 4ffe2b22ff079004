#include "hub/choose.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/buffer.h"
#include "formats/safetensors.h"

#define DEFAULT_TAG "Q8_0"
#define DIGITS "0123456789"
#define WORD_BREAKS "-."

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

/* ---- GGUF: FOLDER/STEM.gguf, or FOLDER/STEM-00001-of-00003.gguf and its other parts ---- */

struct gguf_name {
    const struct hub_file *file;
    char stem[NAME_MAX + 1];
    const char *part_suffix; /* in the file's path; NULL unless it is split */
    int n_parts;
    const char *type; /* in `stem`, as "Q4_K_M" or "UD-Q4_K_XL"; the whole stem if it shows none */
    size_t n_type_bytes;
};

static bool is_type(const char *word) {
    static const char *const families[] = {"Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP"};
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        size_t n_bytes = strlen(families[i]);
        if (!strncasecmp(word, families[i], n_bytes) && strspn(word + n_bytes, DIGITS)) return true;
    }
    return false;
}

static void find_type(struct gguf_name *name) {
    name->type = name->stem;
    name->n_type_bytes = strlen(name->stem);
    for (const char *word = name->stem; *word; word += strspn(word, WORD_BREAKS)) {
        const char *type = strncasecmp(word, "UD-", 3) ? word : word + 3;
        size_t n_bytes = (size_t)(type - word) + strcspn(type, WORD_BREAKS);
        if (is_type(type)) {
            name->type = word;
            name->n_type_bytes = n_bytes;
        }
        word += n_bytes;
    }
}

/* Vision towers, draft heads and importance matrices are GGUF files too. */
static bool is_side_file(const char *base) {
    return strcasestr(base, "mmproj") || !strncasecmp(base, "mtp-", 4) || !strncasecmp(base, "imatrix", 7) ||
           strcasestr(base, ".imatrix.");
}

/* False unless the file is a GGUF model, or the first part of one. */
static bool parse_gguf_name(const struct hub_file *file, struct gguf_name *name) {
    const size_t n_extension_bytes = strlen(".gguf"), n_part_bytes = strlen("-00001-of-00003");
    const char *slash = strrchr(file->path, '/'), *base = slash ? slash + 1 : file->path;
    size_t n_bytes = strlen(base);
    if (n_bytes <= n_extension_bytes || n_bytes > NAME_MAX || is_side_file(base)) return false;
    n_bytes -= n_extension_bytes;
    if (strcmp(base + n_bytes, ".gguf") != 0) return false;
    *name = (struct gguf_name){.file = file, .n_parts = 1};
    const char *part = n_bytes > n_part_bytes ? base + n_bytes - n_part_bytes : "";
    if (*part == '-' && strspn(part + 1, DIGITS) == 5 && !strncmp(part + 6, "-of-", 4) &&
        strspn(part + 10, DIGITS) == 5) {
        if (strtol(part + 1, NULL, 10) != 1) return false;
        name->part_suffix = part;
        name->n_parts = (int)strtol(part + 10, NULL, 10);
        n_bytes -= n_part_bytes;
    }
    memcpy(name->stem, base, n_bytes);
    find_type(name);
    return true;
}

static bool has_words(const char *stem, const char *words) {
    for (const char *at = strcasestr(stem, words); at; at = strcasestr(at + 1, words)) {
        char after = at[strlen(words)];
        if ((at == stem || strchr(WORD_BREAKS, at[-1])) && (!after || strchr(WORD_BREAKS, after)))
            return true;
    }
    return false;
}

/* How well a model answers to a tag; 0 is not at all. All answer to NULL. */
static int match_rank(const struct gguf_name *name, const char *tag) {
    enum { WORDS = 1, TYPE, STEM, PATH };
    int rank = 0;
    if (!tag || has_words(name->stem, tag)) rank = WORDS;
    if (tag && strlen(tag) == name->n_type_bytes && !strncasecmp(name->type, tag, name->n_type_bytes))
        rank = TYPE;
    if (tag && !strcasecmp(name->stem, tag)) rank = STEM;
    if (tag && !strcmp(name->file->path, tag)) rank = PATH;
    return rank;
}

struct matches {
    int rank; /* the best */
    size_t count;
    const struct hub_file *file; /* one of them */
};

static struct matches find_matches(const struct listing *listing, const char *tag) {
    struct matches best = {0};
    for (size_t i = 0; i < listing->n_files; i++) {
        struct gguf_name name;
        int rank = parse_gguf_name(&listing->files[i], &name) ? match_rank(&name, tag) : 0;
        if (rank > best.rank) best = (struct matches){.rank = rank, .file = name.file};
        if (rank && rank == best.rank) best.count++;
    }
    return best;
}

/* Says what to write instead: the paths of the models that tie for a tag, or else the tags of all. */
static idem_status fail_with_options(const struct listing *listing, const char *repo_id, const char *tag,
                                     idem_error *err) {
    int tied_rank = tag ? find_matches(listing, tag).rank : 0;
    struct buffer options = {0};
    for (size_t i = 0; i < listing->n_files && options.size < sizeof err->message; i++) {
        struct gguf_name name;
        if (!parse_gguf_name(&listing->files[i], &name)) continue;
        if (!tied_rank)
            buffer_printf(&options, " %.*s", (int)name.n_type_bytes, name.type);
        else if (match_rank(&name, tag) == tied_rank)
            buffer_printf(&options, " %s", name.file->path);
    }
    const char *list = options.data ? options.data : "";
    if (tag)
        error_set(err, IDEM_ERR_ARGUMENT, "%s: %s the tag '%s'; write %s:TAG with one of:%s", repo_id,
                  tied_rank ? "several models have" : "no model has", tag, repo_id, list);
    else
        error_set(err, IDEM_ERR_ARGUMENT, "%s: it has several models; write %s:TAG with one of:%s", repo_id,
                  repo_id, list);
    buffer_free(&options);
    return IDEM_ERR_ARGUMENT;
}

static idem_status add_gguf(const struct listing *listing, const char *repo_id, const struct hub_file *first,
                            struct choice *choice, idem_error *err) {
    choice->is_gguf = true;
    TRY(add(listing, repo_id, first->path, choice, err));
    struct gguf_name name;
    if (!parse_gguf_name(first, &name)) return IDEM_OK;
    for (int part = 2; part <= name.n_parts; part++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%.*s-%05d-of-%05d.gguf", (int)(name.part_suffix - first->path),
                 first->path, part, name.n_parts);
        TRY(add(listing, repo_id, path, choice, err));
    }
    return IDEM_OK;
}

static idem_status choose_gguf(const struct listing *listing, const char *repo_id, const char *tag,
                               struct choice *choice, idem_error *err) {
    struct matches all = find_matches(listing, NULL);
    if (!all.count && tag)
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "%s: it has no GGUF model for the tag '%s' to choose; leave the tag out", repo_id, tag);
    if (!all.count)
        return FAIL(
            err, IDEM_ERR_UNSUPPORTED,
            "%s: it has neither config.json with model.safetensors (whole or sharded) nor a GGUF model",
            repo_id);
    struct matches found = !tag && all.count == 1 ? all : find_matches(listing, tag ? tag : DEFAULT_TAG);
    if (found.count != 1) return fail_with_options(listing, repo_id, tag, err);
    return add_gguf(listing, repo_id, found.file, choice, err);
}

/* ---- Safetensors ---- */

idem_status choose_model(const struct listing *listing, const char *repo_id, const char *tag,
                         struct choice *choice, idem_error *err) {
    static const char *const small_files[] = {"config.json",         "generation_config.json",
                                              "tokenizer.json",      "tokenizer_config.json",
                                              "chat_template.jinja", "open_jev_export.json"};
    *choice = (struct choice){0};
    const struct hub_file *whole = listing_find(listing, "model.safetensors");
    const struct hub_file *index = listing_find(listing, "model.safetensors.index.json");
    if (tag || !listing_find(listing, "config.json") || (!whole && !index))
        return choose_gguf(listing, repo_id, tag, choice, err);
    for (size_t i = 0; i < COUNT_OF(small_files); i++)
        if (listing_find(listing, small_files[i])) TRY(add(listing, repo_id, small_files[i], choice, err));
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

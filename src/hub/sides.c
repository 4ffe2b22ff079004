#include "hub/sides.h"

#include <ctype.h>
#include <string.h>

#include "hub/gguf_name.h"

/* Best first. A draft layer's precision hardly matters, and a tower's does. */
static const char *const TYPES[N_SIDE_FILES][3] = {
    [SIDE_DRAFT] = {"Q4_K_M", "Q8_0", "F16"},
    [SIDE_VISION] = {"BF16", "F16", "F32"},
};

static const char *base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static bool is_of_kind(const char *path, enum side_file kind) {
    const char *base = base_name(path), *extension = strrchr(base, '.');
    if (!extension || strcmp(extension, ".gguf") != 0 || strstr(base, "-of-0")) return false;
    return kind == SIDE_DRAFT ? strncasecmp(base, "mtp-", 4) == 0 : strcasestr(base, "mmproj") != NULL;
}

/* What a file's name says of its model: the letters and digits before its type, without a side file's words.
 */
struct family {
    char text[NAME_MAX + 1];
};

static struct family family_of(const char *path) {
    static const char *const IGNORED[] = {"mtp", "mmproj", "shared", "ud", "gguf"};
    struct family family = {""};
    size_t n_bytes = 0;
    for (const char *word = base_name(path); *word && !gguf_word_is_type(word);) {
        size_t length = strcspn(word, WORD_BREAKS);
        bool is_ignored = false;
        for (size_t i = 0; i < COUNT_OF(IGNORED); i++)
            is_ignored |= length == strlen(IGNORED[i]) && strncasecmp(word, IGNORED[i], length) == 0;
        for (size_t i = 0; i < length && !is_ignored && n_bytes < NAME_MAX; i++)
            if (isalnum((unsigned char)word[i]))
                family.text[n_bytes++] = (char)tolower((unsigned char)word[i]);
        word += length + strspn(word + length, WORD_BREAKS);
    }
    return family;
}

static bool has_other_models(const struct listing *listing, const struct family *model) {
    for (size_t i = 0; i < listing->n_files; i++) {
        struct gguf_name name;
        if (gguf_name_parse(&listing->files[i], &name) &&
            strcmp(family_of(name.file->path).text, model->text) != 0)
            return true;
    }
    return false;
}

/* The model's own name comes first, and then the type. */
static int rank_of(const char *path, bool has_name, enum side_file kind) {
    int n_types = (int)COUNT_OF(TYPES[kind]), place = 0;
    while (place < n_types && !strcasestr(base_name(path), TYPES[kind][place])) place++;
    return has_name * (n_types + 1) + n_types - place;
}

const struct hub_file *choose_side(const struct listing *listing, const char *model_path, enum side_file kind,
                                   bool is_repository) {
    const struct family model = family_of(model_path);
    bool takes_unnamed = is_repository || !has_other_models(listing, &model);
    const struct hub_file *best = NULL;
    int best_rank = -1;
    for (const struct hub_file *file = listing->files; file < listing->files + listing->n_files; file++) {
        if (!is_of_kind(file->path, kind)) continue;
        const struct family side = family_of(file->path);
        bool has_name = strcmp(side.text, model.text) == 0;
        bool is_unnamed = !side.text[0] || !strcmp(side.text, "model");
        if (!has_name && !is_repository && !(is_unnamed && takes_unnamed)) continue;
        int rank = rank_of(file->path, has_name, kind);
        if (rank < best_rank) continue;
        /* The smaller lacks what the model has anyway. A folder's order must decide nothing. */
        if (rank == best_rank &&
            (file->size != best->size ? file->size > best->size : strcmp(file->path, best->path) > 0))
            continue;
        best = file;
        best_rank = rank;
    }
    return best;
}

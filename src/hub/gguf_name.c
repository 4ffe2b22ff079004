#include "hub/gguf_name.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"

static bool starts_with(const char *text, const char *start) {
    return strncasecmp(text, start, strlen(start)) == 0;
}

bool gguf_word_is_type(const char *word) {
    static const char *const FAMILIES[] = {"Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP"};
    for (size_t i = 0; i < COUNT_OF(FAMILIES); i++)
        if (starts_with(word, FAMILIES[i]) && strspn(word + strlen(FAMILIES[i]), DIGITS)) return true;
    return false;
}

static void find_type(struct gguf_name *name) {
    name->type_end = strlen(name->stem);
    for (const char *word = name->stem; *word; word += strspn(word, WORD_BREAKS)) {
        const char *type = starts_with(word, "UD-") ? word + strlen("UD-") : word;
        const char *end = type + strcspn(type, WORD_BREAKS);
        if (gguf_word_is_type(type)) {
            name->type_start = (size_t)(word - name->stem);
            name->type_end = (size_t)(end - name->stem);
        }
        word = end;
    }
}

/* Vision towers, drafters and importance matrices are GGUF files too. These are the names that llama.cpp's
 * tools give them. */
static bool is_side_file(const char *base) {
    static const char *const STARTS[] = {"mtp-", "dflash-", "dspark-", "eagle3-", "imatrix"};
    for (size_t i = 0; i < COUNT_OF(STARTS); i++)
        if (starts_with(base, STARTS[i])) return true;
    return strcasestr(base, "mmproj") || strcasestr(base, ".imatrix.");
}

/* Is one of the path's words `word`, perhaps with a version after it? */
static bool has_word(const char *path, const char *word) {
    static const char BREAKS[] = WORD_BREAKS "_/";
    for (const char *at = strcasestr(path, word); at; at = strcasestr(at + 1, word)) {
        const char *end = at + strlen(word);
        if ((at == path || strchr(BREAKS, at[-1])) && strchr(BREAKS, end[strspn(end, DIGITS)])) return true;
    }
    return false;
}

static bool names_drafter(const char *path) {
    static const char *const WORDS[] = {"draft", "drafter", "dflash", "dspark", "eagle3"};
    for (size_t i = 0; i < COUNT_OF(WORDS); i++)
        if (has_word(path, WORDS[i])) return true;
    return false;
}

static bool is_part_suffix(const char *text) {
    return text[0] == '-' && strspn(text + 1, DIGITS) == 5 && strncmp(text + 6, "-of-", 4) == 0 &&
           strspn(text + 10, DIGITS) == 5;
}

bool gguf_name_parse(const struct hub_file *file, struct gguf_name *name) {
    const size_t n_extension_bytes = strlen(".gguf"), n_part_bytes = strlen("-00001-of-00003");
    const char *slash = strrchr(file->path, '/'), *base = slash ? slash + 1 : file->path;
    size_t n_bytes = strlen(base);
    if (n_bytes <= n_extension_bytes || n_bytes > NAME_MAX || is_side_file(base)) return false;
    n_bytes -= n_extension_bytes;
    if (strcmp(base + n_bytes, ".gguf") != 0) return false;
    *name = (struct gguf_name){.file = file,
                               .n_parts = 1,
                               .names_drafter = names_drafter(file->path),
                               .in_mtp_folder = starts_with(file->path, "mtp/")};
    const char *part = n_bytes > n_part_bytes ? base + n_bytes - n_part_bytes : "";
    if (is_part_suffix(part)) {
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

enum tag_match gguf_name_match(const struct gguf_name *name, const char *tag) {
    if (strcmp(name->file->path, tag) == 0) return MATCHES_PATH;
    if (strcasecmp(name->stem, tag) == 0) return MATCHES_STEM;
    if (strlen(tag) == name->type_end - name->type_start && starts_with(name->stem + name->type_start, tag))
        return MATCHES_TYPE;
    return has_words(name->stem, tag) ? MATCHES_WORDS : MATCHES_NOT;
}

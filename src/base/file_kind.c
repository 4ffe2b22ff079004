#include "base/file_kind.h"

#include <string.h>
#include <strings.h>

#define MAGIC(offset, bytes) offset, bytes, sizeof(bytes) - 1
#define COMPRESSED(tool) "compressed with " tool "; unpack it first"

enum { MAX_LEADING_BYTES = 256 };

static const struct {
    size_t offset;
    const char *bytes;
    size_t n_bytes;
    struct file_kind kind;
} MAGICS[] = {
    {MAGIC(0, "\x1F\x8B"), {FILE_BINARY, COMPRESSED("gzip")}},
    {MAGIC(0, "\x28\xB5\x2F\xFD"), {FILE_BINARY, COMPRESSED("zstd")}},
    {MAGIC(0, "\xFD\x37zXZ"), {FILE_BINARY, COMPRESSED("xz")}},
    {MAGIC(4, "1AY&SY"), {FILE_BINARY, COMPRESSED("bzip2")}},
    {MAGIC(0, "PK\3\4"), {FILE_BINARY, "a zip archive, as PyTorch checkpoints and Office files are"}},
    {MAGIC(0, "\x80\2"), {FILE_BINARY, "a Python pickle, as old PyTorch checkpoints are"}},
    {MAGIC(0, "PAR1\x15"), {FILE_BINARY, "a Parquet table; export it as JSON Lines"}},
    {MAGIC(0, "ARROW1\0"), {FILE_BINARY, "an Arrow table; export it as JSON Lines"}},
    {MAGIC(0, "%PDF-"), {FILE_BINARY, "a PDF file; take its text out with pdftotext"}},
    {MAGIC(0, "\xFF\xFE\0\0"), {FILE_BINARY, "UTF-32; save it as UTF-8"}},
    {MAGIC(0, "\0\0\xFE\xFF"), {FILE_BINARY, "UTF-32; save it as UTF-8"}},
    {MAGIC(0, "GGUF\3\0"), {FILE_BINARY, "a GGUF model"}},
    {MAGIC(0, "tjgg"), {FILE_GUESS, "a model in the format that came before GGUF; use a GGUF file"}},
    {MAGIC(4, "\0\0\0\0{\""), {FILE_BINARY, "a safetensors file"}},
    {MAGIC(0, "\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"),
     {FILE_GUESS, "zeros at its start, as an unfinished download leaves; download it again"}},
};

static const struct file_kind POINTER = {
    FILE_POINTER, "a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"};
static const struct file_kind PAGE = {
    FILE_RESPONSE, "an HTML page, not the file itself; download it from the link that has /resolve/ in place "
                   "of /blob/, or give a model by its hub name"};
static const struct file_kind REFUSAL = {
    FILE_RESPONSE, "a server's error message, not the file itself; check the link and your access, and "
                   "download it again"};
static const struct file_kind REDIRECT = {
    FILE_RESPONSE, "a server's redirect, not the file itself; download it again, with -L if you use curl"};

/* In either case, after any byte order mark and white space. */
static const struct {
    const char *text;
    const struct file_kind *kind;
} OPENINGS[] = {
    {"version https://git-lfs", &POINTER},
    {"<!doctype html", &PAGE},
    {"<html", &PAGE},
    {"<head", &PAGE},
    {"<!--", &PAGE},
    {"<?xml", &REFUSAL},
    {"Entry not found", &REFUSAL},
    {"Repository not found", &REFUSAL},
    {"Invalid username or password", &REFUSAL},
    {"Access to model", &REFUSAL},
    {"Found. Redirecting to", &REDIRECT},
    {"Temporary Redirect. Redirecting to", &REDIRECT},
};

const struct file_kind *file_kind_of(const void *bytes, size_t n_bytes) {
    const char *text = bytes;
    for (size_t i = 0; i < COUNT_OF(MAGICS); i++)
        if (n_bytes >= MAGICS[i].offset + MAGICS[i].n_bytes &&
            memcmp(text + MAGICS[i].offset, MAGICS[i].bytes, MAGICS[i].n_bytes) == 0)
            return &MAGICS[i].kind;
    size_t start = n_bytes >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    while (start < MIN(n_bytes, MAX_LEADING_BYTES) && (uint8_t)text[start] <= ' ') start++;
    for (size_t i = 0; i < COUNT_OF(OPENINGS); i++) {
        size_t size = strlen(OPENINGS[i].text);
        if (size <= n_bytes - start && !strncasecmp(text + start, OPENINGS[i].text, size))
            return OPENINGS[i].kind;
    }
    return NULL;
}

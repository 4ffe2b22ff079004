/* A folder of the cache on disk. The parts are the file of one entry, the file `usage`, and the name of a
 * file beside them. The entry is read, and then others are written until room must be made. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "base/buffer.h"
#include "engine/disk/folder.h"
#include "engine/disk/quota.h"
#include "fuzz.h"

enum { N_BYTES = 48, MAX_FILES = 2 };

static const struct entry WANTED = {STATE_BLOCK, {{1, 2, 3}}, PAGE_TOKENS, .n_bytes = N_BYTES};

static bool put_file(int directory, const char *name, struct view content) {
    unlinkat(directory, name, 0);
    int fd = openat(directory, name, O_WRONLY | O_CREAT | O_EXCL, 0600);
    if (fd < 0) return false;
    REQUIRE(write(fd, content.data, content.size) == (ssize_t)content.size);
    close(fd);
    return true;
}

static bool has_file(int directory, const char *name) { return faccessat(directory, name, F_OK, 0) == 0; }

/* The file that a writer would make of these bytes. */
static struct buffer make_file(struct entry entry, uint8_t *bytes) {
    entry.bytes = bytes;
    const struct entry_header header = entry_make_header(&entry);
    struct buffer file = {0};
    buffer_append(&file, &header, sizeof header);
    buffer_append(&file, bytes, entry.n_bytes);
    return file;
}

/* Only what a writer makes is accepted, and anything else is deleted. */
static bool try_reading(int directory, struct view file) {
    uint8_t bytes[N_BYTES] = {0}, stored[N_BYTES] = {0};
    struct entry entry = WANTED;
    entry.bytes = bytes;
    char name[ENTRY_NAME_SIZE];
    entry_make_name(&entry, name);
    REQUIRE(put_file(directory, name, file));
    if (file.size >= N_BYTES) memcpy(stored, file.data + file.size - N_BYTES, N_BYTES);
    struct buffer sound = make_file(entry, stored);
    bool is_sound = view_equal(file, (struct view){sound.data, sound.size});
    buffer_free(&sound);
    REQUIRE(folder_read(directory, &entry) == is_sound && has_file(directory, name) == is_sound);
    REQUIRE(!is_sound || memcmp(bytes, stored, N_BYTES) == 0);
    return is_sound;
}

static void try_writing(struct folder *folder, int directory, struct view usage, struct view neighbour) {
    char name[NAME_MAX + 1] = "";
    memcpy(name, neighbour.data, MIN(neighbour.size, NAME_MAX));
    bool is_own = strcmp(name, "usage") == 0 || strcmp(name, "partial") == 0;
    bool has_neighbour = !is_own && !strchr(name, '/') && put_file(directory, name, view_of("x"));
    REQUIRE(put_file(directory, "usage", usage));
    uint8_t bytes[N_BYTES] = {0};
    struct entry entries[2 * MAX_FILES + 1], parsed;
    for (size_t i = 0; i < COUNT_OF(entries); i++)
        entries[i] = (struct entry){KV_BLOCK, {{(uint8_t)i}}, PAGE_TOKENS, bytes, N_BYTES};
    folder->is_counted = true;
    const struct timespec later = {.tv_sec = time(NULL) + 1000};
    REQUIRE(folder_write(folder, entries, COUNT_OF(entries), later, NULL) == IDEM_OK);
    REQUIRE(folder_read(directory, &entries[COUNT_OF(entries) - 1]));
    if (!has_neighbour) return;
    REQUIRE(entry_parse_name(name, &parsed) || has_file(directory, name));
    unlinkat(directory, name, 0);
}

bool fuzz_one(struct view input) {
    struct view file = fuzz_part(&input), usage = fuzz_part(&input), neighbour = fuzz_part(&input);
    struct folder folder = {.max_bytes = MAX_FILES * quota_charge(1)};
    snprintf(folder.path, sizeof folder.path, "%s", fuzz_path("").text);
    int directory = folder_enter(&folder);
    bool is_sound = try_reading(directory, file);
    try_writing(&folder, directory, usage, neighbour);
    close(directory);
    return is_sound;
}

void fuzz_seeds(void) {
    uint8_t bytes[N_BYTES] = "the bytes of a state";
    struct buffer input = make_file(WANTED, bytes);
    buffer_append_text(&input, FUZZ_SEPARATOR);
    buffer_append(&input, (const uint64_t[]){4096, ~UINT64_C(4096)}, 2 * sizeof(uint64_t));
    char name[ENTRY_NAME_SIZE];
    entry_make_name(&(struct entry){KV_BLOCK, {{0xab, 0xcd}}, .end = 2 * PAGE_TOKENS}, name);
    buffer_printf(&input, FUZZ_SEPARATOR "%s", name);
    fuzz_seed((struct view){input.data, input.size});
    buffer_free(&input);
}

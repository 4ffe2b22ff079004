/* How much memory this process can take without being killed for it. */
#include "base/host_memory.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/common.h"

/* Address space for code, stacks and the heap's own reservations. */
#define ADDRESS_SPACE_MARGIN ((uint64_t)64 << 20)

/* The number after `key` at the start of a line, or `fallback`. */
static uint64_t read_number(const char *directory, const char *name, const char *key, uint64_t fallback) {
    char path[PATH_MAX], line[256];
    if (snprintf(path, sizeof path, "%s/%s", directory, name) >= (int)sizeof path) return fallback;
    FILE *file = fopen(path, "re");
    if (!file) return fallback;
    uint64_t result = fallback;
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0) continue;
        char *start = line + strlen(key), *end;
        uint64_t number = strtoull(start, &end, 10);
        if (end != start) result = number;
        break;
    }
    fclose(file);
    return result;
}

static uint64_t left_of(uint64_t limit, uint64_t used) { return limit > used ? limit - used : 0; }

struct cgroup_version {
    const char *marker,
        *root; /* what precedes the group's path in /proc/self/cgroup, and in the file system */
    const char *limit, *usage, *cache_keys[2];
};

static const struct cgroup_version CGROUP_VERSIONS[] = {
    {"0::", "/sys/fs/cgroup", "memory.max", "memory.current", {"active_file ", "inactive_file "}},
    {":memory:",
     "/sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file ", "total_inactive_file "}},
};

/* The least room in a group and those above it. Cached files count as room, as they do in MemAvailable. */
static uint64_t cgroup_room(const struct cgroup_version *version, const char *group) {
    char directory[PATH_MAX];
    snprintf(directory, sizeof directory, "%s%.*s", version->root, (int)strcspn(group, "\n"), group);
    for (uint64_t room = UINT64_MAX;;) {
        uint64_t used = read_number(directory, version->usage, "", 0);
        for (size_t i = 0; i < COUNT_OF(version->cache_keys); i++)
            used = left_of(used, read_number(directory, "memory.stat", version->cache_keys[i], 0));
        uint64_t left = left_of(read_number(directory, version->limit, "", UINT64_MAX), used);
        room = MIN(room, left);
        char *slash = strrchr(directory + strlen(version->root), '/');
        if (!slash) return room;
        *slash = '\0';
    }
}

static uint64_t room_in_cgroups(void) {
    uint64_t room = UINT64_MAX;
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file) return room;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, file)) {
        for (size_t i = 0; i < COUNT_OF(CGROUP_VERSIONS); i++) {
            const char *marker = strstr(line, CGROUP_VERSIONS[i].marker);
            if (!marker) continue;
            uint64_t left = cgroup_room(&CGROUP_VERSIONS[i], marker + strlen(CGROUP_VERSIONS[i].marker));
            room = MIN(room, left);
        }
    }
    fclose(file);
    return room;
}

/* A model that is already mapped is not counted as used: matrix_bytes charges for it. */
static uint64_t room_in_address_space(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return UINT64_MAX;
    return left_of(limit.rlim_cur,
                   read_number("/proc/self", "status", "VmData:", 0) * 1024 + ADDRESS_SPACE_MARGIN);
}

uint64_t host_total_bytes(void) {
    return (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
}

size_t host_available_bytes(void) {
    uint64_t rooms[] = {read_number("/proc", "meminfo", "MemAvailable:", host_total_bytes() / 1024) * 1024,
                        room_in_cgroups(), room_in_address_space()};
    uint64_t least = SIZE_MAX;
    for (size_t i = 0; i < COUNT_OF(rooms); i++) least = MIN(least, rooms[i]);
    return (size_t)least;
}

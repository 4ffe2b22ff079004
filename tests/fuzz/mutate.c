/* libFuzzer's mutator. Changed bytes seldom leave JSON valid, so a part that is JSON has one value changed.
 */
#include <jansson.h>

#include "base/random.h"
#include "fuzz.h"

enum { N_KEYS = 512, KEY_BYTES = 48, MAX_STRING_BYTES = 512 };

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

/* ---- The keys that the code looks for. The linker sends every call of json_object_get here. ---- */

static char keys[N_KEYS][KEY_BYTES];
static size_t n_keys;

json_t *real_object_get(const json_t *object, const char *key) __asm__("__real_json_object_get");
json_t *noting_object_get(const json_t *object, const char *key) __asm__("__wrap_json_object_get");

json_t *noting_object_get(const json_t *object, const char *key) {
    static bool seen[1 << 16];
    json_t *value = real_object_get(object, key);
    if (value || !key || n_keys == N_KEYS) return value;
    uint16_t hash = 0;
    size_t n_bytes = 0;
    for (; key[n_bytes]; n_bytes++) hash = (uint16_t)(hash * 31 + key[n_bytes]);
    if (!seen[hash] && n_bytes < KEY_BYTES) memcpy(keys[n_keys++], key, n_bytes);
    seen[hash] = true;
    return value;
}

/* ---- Changing a value ---- */

struct dice {
    uint64_t seed, n_rolls;
};

static size_t roll(struct dice *dice, size_t n_sides) {
    return random_bits(dice->seed, dice->n_rolls++) % n_sides;
}

/* A place in an array or an object that is not empty. */
struct place {
    json_t *parent, *value;
    size_t index;
    const char *key; /* NULL in an array */
};

static size_t count_children(const json_t *value) { return json_array_size(value) + json_object_size(value); }

static struct place pick_place(struct dice *dice, json_t *parent) {
    struct place place = {.parent = parent, .index = roll(dice, count_children(parent))};
    void *at = json_object_iter(parent);
    for (size_t i = 0; at && i < place.index; i++) at = json_object_iter_next(parent, at);
    place.key = at ? json_object_iter_key(at) : NULL;
    place.value = at ? json_object_iter_value(at) : json_array_get(parent, place.index);
    return count_children(place.value) && roll(dice, 5) ? pick_place(dice, place.value) : place;
}

static json_t *changed_string(const char *text, size_t n_bytes) {
    uint8_t bytes[MAX_STRING_BYTES];
    n_bytes = MIN(n_bytes, sizeof bytes);
    memcpy(bytes, text, n_bytes);
    n_bytes = LLVMFuzzerMutate(bytes, n_bytes, sizeof bytes);
    return json_stringn((char *)bytes, utf8_valid_prefix((struct view){(char *)bytes, n_bytes}));
}

static json_t *changed_number(struct dice *dice, double old) {
    const double reals[] = {old / 2, old * 1.5, -old, 0.5, 1e-50, 1e30, 1e39, 1e300};
    const json_int_t whole = old > -1e18 && old < 1e18 ? (json_int_t)old : 0;
    const json_int_t power = (json_int_t)1 << roll(dice, roll(dice, 2) ? 11 : 63);
    const json_int_t integers[] = {0, -1, whole + 1, whole - 1, whole * 2, power, power - 1, power + 1};
    json_t *real = roll(dice, 4) ? NULL : json_real(reals[roll(dice, COUNT_OF(reals))]);
    return real ? real : json_integer(integers[roll(dice, COUNT_OF(integers))]);
}

static json_t *new_value(struct dice *dice, json_t *root) {
    switch (roll(dice, 9)) {
    case 0: return json_null();
    case 1: return json_boolean(roll(dice, 2));
    case 2: return roll(dice, 2) ? json_array() : json_object();
    case 3: return json_pack("[o]", new_value(dice, root));
    case 4: return changed_string("", 0);
    case 5:
    case 6: return changed_number(dice, 1);
    default: return json_deep_copy(pick_place(dice, root).value);
    }
}

static json_t *changed_value(struct dice *dice, json_t *root, const json_t *old) {
    if (json_is_number(old) && roll(dice, 4)) return changed_number(dice, json_number_value(old));
    if (json_is_string(old) && roll(dice, 4))
        return changed_string(json_string_value(old), json_string_length(old));
    return new_value(dice, root);
}

static void add_beside(struct dice *dice, json_t *root, struct place place) {
    json_t *value = roll(dice, 3) ? new_value(dice, root) : json_deep_copy(place.value);
    if (!place.key) {
        json_array_insert_new(place.parent, place.index, value);
        return;
    }
    json_t *key = n_keys && roll(dice, 4) ? json_string(keys[roll(dice, n_keys)])
                                          : changed_string(place.key, strlen(place.key));
    json_object_set_new(place.parent, json_string_value(key), value);
    json_decref(key);
}

static void change_json(struct dice *dice, json_t *root) {
    struct place place = pick_place(dice, root);
    size_t action = roll(dice, 8);
    if (action < 3)
        add_beside(dice, root, place);
    else if (action == 3 && place.key)
        json_object_del(place.parent, place.key);
    else if (action == 3)
        json_array_remove(place.parent, place.index);
    else if (place.key)
        json_object_set_new(place.parent, place.key, changed_value(dice, root, place.value));
    else
        json_array_set_new(place.parent, place.index, changed_value(dice, root, place.value));
}

/* ---- Changing an input ---- */

static struct view pick_part(struct dice *dice, struct view rest) {
    struct view chosen = fuzz_part(&rest);
    for (size_t n_seen = 2; rest.size; n_seen++) {
        struct view part = fuzz_part(&rest);
        if (roll(dice, n_seen) == 0) chosen = part;
    }
    return chosen;
}

/* Rewrites a part in place, within `room` bytes, and returns its new size. */
static size_t change_part(struct dice *dice, uint8_t *part, size_t size, size_t room) {
    json_t *root = roll(dice, 8) ? json_loadb((char *)part, size, JSON_ALLOW_NUL, NULL) : NULL;
    size_t n_bytes = 0;
    if (count_children(root)) {
        change_json(dice, root);
        n_bytes = json_dumpb(root, (char *)part, room, JSON_COMPACT);
    }
    json_decref(root);
    return n_bytes ? MIN(n_bytes, room) : LLVMFuzzerMutate(part, size, room);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    struct dice dice = {.seed = seed};
    if (size >= max_size || roll(&dice, 16) == 0) return LLVMFuzzerMutate(data, size, max_size);
    struct view part = pick_part(&dice, (struct view){(char *)data, size});
    size_t start = (size_t)(part.data - (char *)data), n_after = size - start - part.size;
    uint8_t *parked = data + max_size - n_after;
    memmove(parked, data + start + part.size, n_after);
    size_t n_bytes = change_part(&dice, data + start, part.size, max_size - n_after - start);
    memmove(data + start + n_bytes, parked, n_after);
    return start + n_bytes + n_after;
}

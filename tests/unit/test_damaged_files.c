/* A very small model in both formats, cut at every length of its header and with seeded bytes changed. Each
 * attempt must end in a message, or in a model whose weights lie in the file. Best run under the sanitizers.
 */
#include "model/storage.h"
#include "support/small_model.h"
#include "unit.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { N_CHANGES = 3000 };

struct sample {
    char *path;        /* of the file that is damaged */
    const char *model; /* what is opened */
    struct buffer bytes;
    size_t header_bytes;
};

struct fixture {
    char *directory;
    struct sample gguf, safetensors, config;
    struct pool *pool;
};

static void put_data(struct sample *sample, size_t n_bytes) {
    sample->header_bytes = sample->bytes.size;
    small_data(&sample->bytes, n_bytes);
}

static void make_samples(struct fixture *fixture) {
    struct small_tensor tensors[SMALL_MAX_TENSORS];
    size_t n_tensors = small_tensors(SMALL_HYBRID, SMALL_GGUF, tensors);
    struct small_keys keys = {0};
    small_model_keys(&keys, SMALL_HYBRID);
    small_key_u32(&keys, "split", "count", 0);
    put_data(&fixture->gguf, small_gguf_header(&fixture->gguf.bytes, &keys, tensors, n_tensors));
    buffer_free(&keys.bytes);
    n_tensors = small_tensors(SMALL_HYBRID, SMALL_SAFETENSORS, tensors);
    put_data(&fixture->safetensors,
             small_safetensors_header(&fixture->safetensors.bytes, tensors, n_tensors));
    small_config(&fixture->config.bytes, SMALL_HYBRID);
    put_data(&fixture->config, 0);
}

static void store(const struct sample *sample, const char *bytes, size_t n_bytes) {
    int descriptor = open(sample->path, O_WRONLY | O_CREAT, 0600);
    assert_int_equal(write(descriptor, bytes, n_bytes), n_bytes);
    assert_int_equal(ftruncate(descriptor, (off_t)n_bytes), 0);
    close(descriptor);
}

static void restore(const struct sample *sample) { store(sample, sample->bytes.data, sample->bytes.size); }

static int set_up(void **state) {
    struct fixture *fixture = *state = calloc(1, sizeof *fixture);
    if (!fixture) return -1;
    fixture->directory = path_join(getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp", "idem-test-XXXXXX");
    assert_non_null(mkdtemp(fixture->directory));
    fixture->gguf.model = fixture->gguf.path = path_join(fixture->directory, "model.gguf");
    fixture->safetensors.path = path_join(fixture->directory, "model.safetensors");
    fixture->config.path = path_join(fixture->directory, "config.json");
    fixture->safetensors.model = fixture->config.model = fixture->directory;
    make_samples(fixture);
    restore(&fixture->gguf);
    restore(&fixture->safetensors);
    restore(&fixture->config);
    return pool_open(1, &fixture->pool, NULL);
}

static int tear_down(void **state) {
    struct fixture *fixture = *state;
    struct sample *samples[] = {&fixture->gguf, &fixture->safetensors, &fixture->config};
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        unlink(samples[i]->path);
        free(samples[i]->path);
        buffer_free(&samples[i]->bytes);
    }
    int status = rmdir(fixture->directory);
    pool_close(fixture->pool);
    free(fixture->directory);
    free(fixture);
    return status;
}

static void assert_in_file(const idem_model *model, const struct matrix_spec *spec) {
    const struct file_map *map = &model->storage->stored.files[0].map;
    for (int i = 0; i < spec->n_parts; i++)
        assert_in_range((uintptr_t)spec->parts[i].data, (uintptr_t)map->data,
                        (uintptr_t)map->data + map->size - tensor_bytes(&spec->parts[i]));
}

/* Returns the model's hash, or 0 if it was refused. */
static uint64_t attempt(const struct fixture *fixture, const struct sample *sample, idem_error *err) {
    idem_model *model;
    uint64_t hash;
    err->message[0] = '\0';
    if (idem_model_open(sample->model, NULL, &model, err) != IDEM_OK) {
        assert_null(model);
        assert_non_null(strstr(err->message, fixture->directory));
        for (const char *c = err->message + strlen(fixture->directory); *c; c++)
            assert_in_range(*c, ' ', '~');
        return 0;
    }
    assert_in_file(model, &model->head);
    for (int i = 0; i < model->config.n_layers; i++) {
        assert_in_file(model, &model->layers[i].matrices[MIXER_IN]);
        assert_in_file(model, &model->layers[i].matrices[MIXER_OUT]);
        assert_in_file(model, &model->layers[i].matrices[FFN_IN]);
        assert_in_file(model, &model->layers[i].matrices[FFN_OUT]);
    }
    assert_int_equal(model_hash(model, fixture->pool, &hash, NULL), IDEM_OK);
    idem_model_close(model);
    return hash;
}

static void every_cut_is_named(void **state) {
    const struct fixture *fixture = *state;
    const struct sample *samples[] = {&fixture->gguf, &fixture->safetensors, &fixture->config};
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        const struct sample *sample = samples[i];
        idem_error err;
        for (size_t size = 0; size < sample->bytes.size; size++) {
            if (size > sample->header_bytes && size + 1 < sample->bytes.size && size % 97) continue;
            store(sample, sample->bytes.data, size);
            assert_int_equal(attempt(fixture, sample, &err), 0);
            if (!strstr(err.message, size ? "cut short" : "empty")) fail_msg("at %zu: %s", size, err.message);
        }
        restore(sample);
        if (!attempt(fixture, sample, &err)) fail_msg("%s", err.message);
    }
}

static char changed_byte(char old, uint64_t bits) {
    static const char LIKELY[] = "0123456789\"[{-e,\0\1\2\10\11\177\200\377";
    if (bits & 1) return (char)(old ^ 1 << (bits >> 1 & 7));
    return LIKELY[(bits >> 1) % (sizeof LIKELY - 1)];
}

static void changed_headers_never_crash(void **state) {
    const struct fixture *fixture = *state;
    const struct sample *samples[] = {&fixture->gguf, &fixture->safetensors, &fixture->config};
    struct buffer copy = {0};
    int n_opened = 0;
    for (uint64_t trial = 0; trial < N_CHANGES * COUNT_OF(samples); trial++) {
        const struct sample *sample = samples[trial % COUNT_OF(samples)];
        buffer_clear(&copy);
        buffer_append(&copy, sample->bytes.data, sample->bytes.size);
        for (uint64_t i = 0; i <= random_bits(trial, 9) % 3; i++) {
            char *byte = &copy.data[random_bits(trial, 2 * i) % sample->header_bytes];
            *byte = changed_byte(*byte, random_bits(trial, 2 * i + 1));
        }
        idem_error err;
        store(sample, copy.data, copy.size);
        n_opened += attempt(fixture, sample, &err) != 0;
        restore(sample);
    }
    buffer_free(&copy);
    assert_in_range(n_opened, 1, N_CHANGES);
}

static void hash_covers_the_end_of_every_tensor(void **state) {
    const struct fixture *fixture = *state;
    const struct sample *sample = &fixture->safetensors;
    idem_error err;
    uint64_t original = attempt(fixture, sample, &err);
    char *end = sample->bytes.data + sample->header_bytes;
    struct small_tensor tensors[SMALL_MAX_TENSORS];
    size_t n_tensors = small_tensors(SMALL_HYBRID, SMALL_SAFETENSORS, tensors);
    for (size_t i = 0; i < n_tensors; i++) {
        end += tensors[i].n_bytes;
        end[-1] ^= 0x40;
        restore(sample);
        end[-1] ^= 0x40;
        uint64_t hash = attempt(fixture, sample, &err);
        if (!hash || hash == original) fail_msg("%s", tensors[i].name);
    }
    restore(sample);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_cut_is_named),
        cmocka_unit_test(changed_headers_never_crash),
        cmocka_unit_test(hash_covers_the_end_of_every_tensor),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}

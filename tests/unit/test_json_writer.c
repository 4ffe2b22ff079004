#include "unit.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/half.h"
#include "base/json/writer.h"
#include "base/random.h"

static void commas_go_between_values(void **state) {
    (void)state;
    struct buffer out = {0};
    json_begin(&out, NULL, '{');
    json_put_ints(&out, "none", NULL, 0);
    json_put_text(&out, "a[", "{");
    json_put_floats(&out, "x", (const float[]){NAN, -0.0f, 0.1f, 2, 1e-10f, -INFINITY}, 6);
    json_put_bool(&out, "b", true);
    json_end(&out, '}');
    assert_string_equal(out.data,
                        "{\"none\":[],\"a[\":\"{\",\"x\":[null,-0.0,0.1,2.0,1e-10,null],\"b\":true}");
    buffer_free(&out);
}

static void strings_are_escaped_and_made_valid(void **state) {
    (void)state;
    struct buffer out = {0};
    static const char TEXT[] = "\"\\\n\0\x1B\xC3\xA9\xE2\x80\xA8\xFF\xE4\xBD";
    json_put_bytes(&out, NULL, TEXT, sizeof TEXT - 1);
    assert_string_equal(out.data,
                        "\"\\\"\\\\\\n\\u0000\\u001b\xC3\xA9\\u2028\xEF\xBF\xBD\xEF\xBF\xBD\xEF\xBF\xBD\"");
    buffer_free(&out);
}

static void pythons_spelling_escapes_only_what_json_must(void **state) {
    (void)state;
    struct buffer out = {0};
    json_append_escaped(&out, view_of("\"\b\x1B\x7F\xE2\x80\xA8\xE4\xBD"), JSON_PYTHON);
    assert_string_equal(out.data, "\\\"\\b\\u001b\x7F\xE2\x80\xA8\xE4\xBD");
    buffer_free(&out);
}

static void floats_read_back_to_the_same_bits(void **state) {
    (void)state;
    struct buffer out = {0};
    for (uint64_t i = 0; i < 30000; i++) {
        /* The first one's shortest spelling, 7.038531e-26, is misread by way of a double. */
        uint32_t bits = i ? (uint32_t)random_bits(1, i) : 0x15AE43FD;
        if (!isfinite(f32_from_bits(bits))) continue;
        buffer_clear(&out);
        json_put_float(&out, NULL, f32_from_bits(bits));
        assert_int_equal(f32_to_bits(strtof(out.data, NULL)), bits);
        assert_int_equal(f32_to_bits((float)strtod(out.data, NULL)), bits);
    }
    buffer_free(&out);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(commas_go_between_values),
        cmocka_unit_test(strings_are_escaped_and_made_valid),
        cmocka_unit_test(pythons_spelling_escapes_only_what_json_must),
        cmocka_unit_test(floats_read_back_to_the_same_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* What `idem score` reads: any bytes as its input file. */
#include "cli/documents.h"
#include "fuzz.h"

static idem_model *model;

static void require_json(const char *text) {
    struct json_problem problem;
    json_t *value =
        json_read(text, strlen(text), JSON_DECODE_ANY | JSON_ALLOW_NUL, JSON_NAN_AS_NULL, &problem);
    REQUIRE(value && !strchr(text, '\n'));
    json_decref(value);
}

/* Returns whether every document was sound. */
static bool take_all(struct documents *documents, size_t n_bytes) {
    bool sound = true;
    size_t last_number = 0;
    idem_error err;
    while (!documents->ended) {
        struct document document;
        if (!fuzz_succeeded(documents_take(documents, true, &document, &err), &err)) return false;
        REQUIRE(documents->n_taken <= 2 * n_bytes && (document.number || documents->ended));
        if (!document.number) break;
        REQUIRE(document.number >= last_number + (documents->records.layout == LAYOUT_LINES));
        last_number = document.number;
        if (!fuzz_succeeded(document.error.status, &document.error)) sound = false;
        REQUIRE(document.n_prompt <= document.n_ids);
        if (document.id) require_json(document.id);
        for (size_t i = 0; documents->plain && i < document.n_ids; i++) REQUIRE(document.ids[i] >= 0);
    }
    return sound;
}

bool fuzz_one(struct view bytes) {
    if (!model) REQUIRE(idem_model_open_random("tiny-plain", NULL, &model, NULL) == IDEM_OK);
    fuzz_write("input", bytes, 0);
    const struct fuzz_path path = fuzz_path("input");
    struct input input;
    struct documents documents = {0};
    idem_error err;
    bool sound =
        fuzz_succeeded(input_open(&input, path.text, &err), &err) &&
        fuzz_succeeded(documents_open(&documents, &input, model, &(struct options){0}, &err), &err) &&
        take_all(&documents, bytes.size);
    documents_close(&documents);
    input_close(&input);
    return sound;
}

void fuzz_seeds(void) {
    static const char *const TEXTS[] = {
        "[1] Plain text,\nin two lines.\n",
        "{\"text\": \"h\\u00e9llo\", \"score\": 1e3}",
        "\xEF\xBB\xBF{\"prompt\": \"a\", \"ids\": NaN}\r\n\r\n{\"ids\": [5, 6.0], \"x\": -Infinity}\r\n[1,2]",
        "[\n {\n  \"text\": \"a]\\\"\"\n },\n [5, 6]\n]\n",
        "{\"n\": [1, \"}\"], \"id\": {\"a\": 12}, \"prompt\": \"a\", \"completion\": \"b\"}",
        "{\"messages\": [{\"role\": \"user\", \"content\": \"a\"}], \"completion\": \"b\"}",
        "{\n  \"text\": \"a\"\n}\n{\n  \"ids\": [1]\n}\n"};
    static const char UTF16[] = "\xFF\xFE"
                                "a\0\x3D\xD8\x00\xDE\n\0";
    for (size_t i = 0; i < COUNT_OF(TEXTS); i++) fuzz_seed(view_of(TEXTS[i]));
    fuzz_seed((struct view){UTF16, sizeof UTF16 - 1});
}

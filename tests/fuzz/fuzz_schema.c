/* Formats: a schema, a regular expression and a grammar in GBNF. The schema is an answer's, and then a forced
 * call's. Whatever is accepted must never lead a random reply into a dead end, or to a value that fails the
 * last check, unless it has a keyword that only that check enforces. */
#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "base/random.h"
#include "fuzz.h"
#include "grammar/xgrammar.h"

enum { N_BYTE_TOKENS = 256, STOP_TOKEN = 258, MAX_TOKENS = 200, MAX_WORDS = 64 };

static idem_model *model;
static idem_grammar_compiler *compiler;

static bool is_allowed(const idem_mask *mask, int32_t id) { return mask->bits[id / 32] >> id % 32 & 1; }

/* It likes to end things, and to escape. Returns -1 if nothing is allowed. */
static int32_t draw(const idem_mask *mask, uint64_t seed) {
    static const int32_t LIKED[] = {'"', '"', '"', '\\', '}', ']', ',', '<', '\n', STOP_TOKEN};
    int32_t liked = LIKED[random_bits(seed, 0) % COUNT_OF(LIKED)], allowed[N_BYTE_TOKENS], n_allowed = 0;
    if (is_allowed(mask, liked)) return liked;
    for (int32_t id = 0; id < N_BYTE_TOKENS; id++)
        if (is_allowed(mask, id)) allowed[n_allowed++] = id;
    if (n_allowed) return allowed[random_bits(seed, 1) % (uint64_t)n_allowed];
    return is_allowed(mask, STOP_TOKEN) ? STOP_TOKEN : -1;
}

static idem_status wander(const idem_request *request, uint64_t seed, idem_error *err) {
    int32_t generated[MAX_TOKENS];
    uint32_t bits[MAX_WORDS];
    for (size_t n_generated = 0; n_generated < MAX_TOKENS;) {
        idem_mask mask = {.bits = bits, .n_words = CEIL_DIV((size_t)idem_model_describe(model)->n_vocab, 32)};
        REQUIRE(mask.n_words <= MAX_WORDS);
        TRY(request->on_mask(request->mask_user, generated, n_generated, &mask, err));
        if (mask.kind == IDEM_MASK_NOT_READY) continue;
        int32_t id = draw(&mask, random_bits(seed, n_generated));
        REQUIRE(mask.kind == IDEM_MASK_BITS && id >= 0);
        if (id == STOP_TOKEN) break;
        generated[n_generated++] = id;
    }
    return IDEM_OK;
}

static bool is_left_to_the_check(const char *message) {
    static const char *const KEYWORDS[] = {"'uniqueItems'", "'oneOf'", "'maxLength'", "'minProperties'"};
    for (size_t i = 0; i < COUNT_OF(KEYWORDS); i++)
        if (strstr(message, KEYWORDS[i])) return true;
    return false;
}

static bool try_options(const idem_grammar_options *options, uint64_t seed) {
    idem_grammar *grammar;
    idem_error err;
    if (!fuzz_succeeded(idem_grammar_open(compiler, options, &grammar, &err), &err))
        return !xgrammar_version();
    for (int i = 0; i < 2 && options->format != IDEM_FORMAT_GBNF; i++) {
        idem_request request = {.prompt = (const int32_t[]){0}, .n_prompt = 1};
        idem_matcher *matcher;
        REQUIRE(idem_matcher_open(grammar, &request, &matcher, NULL) == IDEM_OK);
        /* A bare value in XML has no type of its own, so a reader may take it for another. */
        if (!fuzz_succeeded(wander(&request, random_bits(seed, (uint64_t)i), &err), &err))
            REQUIRE(err.status == IDEM_ERR_CHECK &&
                    (options->strict || strstr(options->text, "Of\"") || is_left_to_the_check(err.message)));
        idem_matcher_close(matcher);
    }
    idem_grammar_close(grammar);
    return true;
}

static bool try_text(idem_format format, struct view text, uint64_t seed) {
    char *copy = strndup(text.size ? text.data : "", text.size);
    bool accepted = try_options(&(idem_grammar_options){format, copy, .reply.plain = true}, seed);
    free(copy);
    return accepted;
}

static void try_call(struct view schema, uint64_t seed) {
    struct buffer definition = {0};
    buffer_printf(&definition, "{\"name\": \"f\", \"parameters\": %.*s}", (int)schema.size,
                  schema.size ? schema.data : "");
    const idem_tools tools = {(const char *[]){definition.data}, 1, .must_call = ""};
    try_options(&(idem_grammar_options){.reply.tools = &tools, .strict = (const bool[]){true}}, seed);
    buffer_free(&definition);
}

bool fuzz_one(struct view input) {
    if (!model) {
        REQUIRE(idem_model_open_random("tiny-plain", NULL, &model, NULL) == IDEM_OK);
        REQUIRE(idem_grammar_compiler_open(model, &compiler, NULL) == IDEM_OK);
    }
    uint64_t seed = input.size;
    struct view schema = fuzz_part(&input), regex = fuzz_part(&input), gbnf = fuzz_part(&input);
    try_call(schema, seed);
    bool accepted = try_text(IDEM_FORMAT_JSON, schema, seed);
    if (regex.size) accepted &= try_text(IDEM_FORMAT_REGEX, regex, seed);
    if (gbnf.size) accepted &= try_text(IDEM_FORMAT_GBNF, gbnf, seed);
    return accepted;
}

void fuzz_seeds(void) {
    static const char *const TEXTS[] = {
        "{\"properties\": {\"a\": {\"type\": \"number\", \"exclusiveMinimum\": -0.5, \"maximum\": 12.25},"
        " \"b\": {\"type\": [\"integer\", \"null\"], \"multipleOf\": 30}, \"c\": {\"$ref\": \"#\"}}, "
        "\"required\": [\"b\"]}",
        "{\"type\": \"array\", \"prefixItems\": [{\"minLength\": 2, \"maxLength\": 40}, {\"format\": "
        "\"date-time\"}],"
        " \"items\": {\"pattern\": \"^(?!a)[a-c\\\\d]+$\", \"maxLength\": 5}, \"minItems\": 3, \"maxItems\": "
        "4}",
        "{\"allOf\": [{\"$ref\": \"#/$defs/d\"}, {\"anyOf\": [{\"required\": [\"x\"]}, {\"maxProperties\": "
        "1}]}],"
        " \"$defs\": {\"d\": {\"patternProperties\": {\"^x\": {\"enum\": [1, \"a\", [null]]}},"
        " \"additionalProperties\": {\"items\": {\"enum\": [1, 2]}, \"uniqueItems\": true}, "
        "\"propertyNames\": {\"maxLength\": 3}}}}",
        "{\"oneOf\": [{\"const\": {\"a\": \"b\"}}, {\"type\": \"string\", \"maxLength\": "
        "600}]}" FUZZ_SEPARATOR "^(?<n>[^\\s\\x41-\\u0100]|\\.{2,3}?)+(?=a)\\w$" FUZZ_SEPARATOR
        "root ::= (item \",\"){1,3} . # end\nitem ::= | [^a-z\\x5d]+ | \"\\n\" root?\n"};
    for (size_t i = 0; i < COUNT_OF(TEXTS); i++) fuzz_seed(view_of(TEXTS[i]));
}

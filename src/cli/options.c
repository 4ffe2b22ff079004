#include "cli/options.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* The type of an option's field. A CHOICE is an enum whose values are in the order of the "a|b|c" in its
 * help. */
enum kind { FLAG, TEXT, TEXTS, CHOICE, INTEGER, INTEGERS, REAL, SIZE, SEED };

struct option_spec {
    const char *name, *value;
    unsigned commands;
    enum kind kind;
    size_t offset;
    const char *help;
    double min, max;
};

#define AT(field) offsetof(struct options, field)
#define IN(command) (1U << (command))
#define ALL (IN(N_COMMANDS) - 1)
#define SEEING (GENERATING | IN(SCORE) | IN(VERIFY))
#define GENERATING (IN(RUN) | IN(SERVE) | IN(BENCH) | IN(CHECK) | IN(INFO))
#define MATH_MODES "auto|f32|f16|bf16|int8|fp8"
#define MAX_TOKENS (1 << 24)

/* clang-format off */
static const struct option_spec OPTIONS[] = {
    {"batch", "FILE", IN(RUN), TEXT, AT(batch), .help = "answer JSON Lines, all together, with a line for each"},
    {"output", "FILE", IN(RUN), TEXT, AT(output), .help = "write the batch's lines here, and resume from those that it has"},
    {"raw", NULL, IN(RUN), FLAG, AT(raw), .help = "continue the prompt as it is, without the chat template"},
    {"system", "TEXT", IN(RUN), TEXT, AT(system), .help = "the system message"},
    {"think", "auto|on|off", IN(RUN), CHOICE, AT(think), .help = "reason before answering"},
    {"thinking-budget", "N", IN(RUN), INTEGER, AT(thinking_budget), "end the reasoning after this many tokens", 0, INT32_MAX},
    {"schema", "FILE", IN(RUN), TEXT, AT(schema), .help = "answer in JSON that satisfies this JSON Schema"},
    {"regex", "PATTERN", IN(RUN), TEXT, AT(regex), .help = "answer with a text that matches this"},
    {"max-tokens", "N", IN(RUN), INTEGER, AT(max_tokens),
     "most tokens in a reply (default: as the context allows)", 0, INT32_MAX},
    {"temperature", "T", IN(RUN), REAL, AT(temperature), "0 takes the best token (default: the model's)", 0, 1000},
    {"top-p", "P", IN(RUN), REAL, AT(top_p), "keep this much probability; 1 keeps all (default: the model's)", 0, 1},
    {"top-k", "K", IN(RUN), INTEGER, AT(top_k), "keep this many tokens; 0 keeps all (default: the model's)",
     0, INT32_MAX},
    {"min-p", "P", IN(RUN), REAL, AT(min_p), "keep tokens this likely beside the best (default: the model's)", 0, 1},
    {"repetition-penalty", "R", IN(RUN), REAL, AT(repetition_penalty), "1 is none (default: the model's)", 0.01, 100},
    {"seed", "N", IN(RUN), SEED, AT(seed), .help = "the same seed gives the same reply (default: a fresh one)"},
    {"min-tokens", "N", IN(RUN), INTEGER, AT(min_tokens), "draw no stop token among this many", 0, INT32_MAX},
    {"stop-token-ids", "N,N...", IN(RUN), INTEGERS, AT(stop_token_ids), "these end the reply too", 0, INT32_MAX},
    {"ignore-eos", NULL, IN(RUN), FLAG, AT(ignore_eos), .help = "go on after a stop token"},

    {"top", "K", IN(SCORE), INTEGER, AT(top), "add the K best tokens of each position", 0, IDEM_MAX_TOP},
    {"format", "auto|jsonl|text", IN(SCORE), CHOICE, AT(format), .help = "how to read the input"},
    {"window", "N", IN(SCORE), INTEGER, AT(window), "score plain text in separate pieces of N tokens",
     2, MAX_TOKENS},
    {"compare", MATH_MODES, IN(SCORE), CHOICE, AT(compare), .help = "measure how far this math is from --math"},
    {"compare-kv", "auto|int8", IN(SCORE), CHOICE, AT(compare_kv), .help = "measure how far this KV type is from --kv"},
    {"compare-model", "MODEL", IN(SCORE), TEXT, AT(compare_model),
     .help = "measure how far this model is from the first"},

    {"host", "ADDRESS", IN(SERVE), TEXT, AT(host), .help = "where to listen (default: 127.0.0.1)"},
    {"port", "N", IN(SERVE), INTEGER, AT(port), "0 picks a free one (default: 8080)", 0, 65535},
    {"api-key", "KEY", IN(SERVE), TEXTS, AT(api_keys),
     .help = "what clients must send; each key gets its own cache (default: $IDEM_API_KEY)"},
    {"allow-origin", "ORIGIN", IN(SERVE), TEXTS, AT(origins),
     .help = "a web site that may use the server, as https://chat.example"},
    {"timeout", "SECONDS", IN(SERVE), INTEGER, AT(timeout),
     "longest wait for a client to send or read (default: 120)", 1, 86400},

    {"prompt", "N,N...", IN(BENCH), INTEGERS, AT(prompts), "prompt lengths (default: 512)", 1, MAX_TOKENS},
    {"sequences", "N,N...", IN(BENCH), INTEGERS, AT(sequences), "sequences that generate together (default: 1)", 1, 1024},
    {"generate", "N", IN(BENCH), INTEGER, AT(generate), "decode steps to time (default: 32)", 0, MAX_TOKENS},
    {"repeat", "N", IN(BENCH), INTEGER, AT(repeat), "timed runs after the warm-up (default: 3)", 1, 1000},
    {"profile", NULL, IN(BENCH), FLAG, AT(profile), .help = "add the time of each stage"},
    {"temperature", "T", IN(BENCH), REAL, AT(temperature), "default: 0, or 1 with --top-p or --top-k", 0, 1000},
    {"top-p", "P", IN(BENCH), REAL, AT(top_p), "keep this much probability (default: all)", 0, 1},
    {"top-k", "K", IN(BENCH), INTEGER, AT(top_k), "keep this many tokens (default: all)", 0, INT32_MAX},
    {"seed", "N", IN(BENCH), SEED, AT(seed), .help = "for sampling (default: 0)"},

    {"size", "auto|small|full", IN(CHECK), CHOICE, AT(size), .help = "auto is full on a GPU, else small"},
    {"only", "TEXT", IN(CHECK), TEXT, AT(only), .help = "run the checks whose name contains TEXT, or one of a comma-separated list"},
    {"report", NULL, IN(CHECK), FLAG, AT(report), .help = "end with the report even after --only"},

    {"json", NULL, IN(RUN) | IN(BENCH) | IN(INFO), FLAG, AT(json), .help = "print the result as JSON"},

    {"model", "MODEL", ALL, TEXT, AT(model), .help = "a GGUF file, a Hugging Face directory or a hub name"},
    {"shape", "NAME[:TYPE]", ALL, TEXT, AT(shape), .help = "random weights in place of a model, as 9b:bf16"},
    {"lora", "DIR", ALL, TEXT, AT(lora), .help = "a PEFT adapter to merge into the model's weights"},
    {"chat-template", "FILE", IN(RUN) | IN(SCORE) | IN(VERIFY) | IN(SERVE) | IN(INFO), TEXT, AT(chat_template),
     .help = "a Jinja template in place of the model's own"},
    {"draft", "auto|off|lookup|mtp", IN(BENCH), CHOICE, AT(engine.draft),
     .help = "default: off, since replies to random prompts repeat themselves"},
    {"draft", "auto|off|lookup|mtp", GENERATING, CHOICE, AT(engine.draft), .help = "where tokens that are guessed ahead come from"},
    {"draft-depth", "N", GENERATING, INTEGER, AT(engine.draft_depth), "most of them in one pass (default: 7, and 3 with mtp)",
     1, IDEM_MAX_DRAFTS},
    {"mtp", "FILE", GENERATING, TEXT, AT(mtp), .help = "the draft layer's GGUF file (default: the model's own)"},
    {"image", "FILE", IN(RUN) | IN(BENCH), TEXTS, AT(images), .help = "a JPEG, PNG, WebP or GIF, before the prompt; may be repeated"},
    {"image-tokens", "N", SEEING, INTEGER, AT(image_tokens), "scale larger images down to this (default: the model's limit)",
     1, 65536},
    {"mmproj", "FILE", SEEING, TEXT, AT(mmproj), .help = "the vision tower's GGUF file (default: the model's own)"},
    {"no-vision", NULL, SEEING, FLAG, AT(no_vision), .help = "neither fetch nor load the vision tower"},
    {"vision", NULL, SEEING, FLAG, AT(vision), .help = "load it even if weights must then stay in host memory"},
    {"cache-dir", "DIR", IN(RUN) | IN(SERVE), TEXT, AT(engine.cache_dir),
     .help = "keep long prefixes in this folder, for later runs and replicas"},
    {"cache-dir-size", "SIZE", IN(RUN) | IN(SERVE), SIZE, AT(engine.cache_dir_size),
     .help = "most that it may take (default: 16G)"},
    {"yarn", "FACTOR", ALL, REAL, AT(yarn), "stretch the model's context with YaRN", 1, 1024},
    {"device", "auto|cpu|cuda[:N]|hip[:N]", ALL, TEXT, AT(engine.device), .help = "where to run, or a comma-separated list of GPUs"},
    {"split", "N,N...", ALL, INTEGERS, AT(split), "layers on each device (default: by free memory)", 1, 1024},
    {"kernels", "auto|portable", ALL, CHOICE, AT(engine.kernels), .help = "the kernel set"},
    {"math", MATH_MODES, ALL, CHOICE, AT(engine.math), .help = "the arithmetic of matrix products"},
    {"kv", "auto|int8", ALL, CHOICE, AT(engine.kv), .help = "the type of cached keys and values"},
    {"context", "N", ALL, INTEGER, AT(engine.context), "tokens of KV (default: the model's, or what fits)",
     1, MAX_TOKENS},
    {"chunk", "N", ALL, INTEGER, AT(engine.chunk), "most rows in one pass", 1, 32768},
    {"sequences", "N", ALL, INTEGER, AT(engine.max_sequences), "most sequences that run at once", 1, 1024},
    {"threads", "N", ALL, INTEGER, AT(engine.n_threads), "default: one for each processor", 1, 1024},
    {"gpu-memory", "SIZE", ALL, SIZE, AT(engine.gpu_memory), .help = "most to take on a GPU, as 20G or 512M"},
    {"kv-memory", "SIZE", ALL, SIZE, AT(engine.kv_memory), .help = "most KV on a GPU; the rest is in host memory"},
    {"cache-memory", "SIZE", ALL, SIZE, AT(engine.cache_memory), .help = "for the prefix cache, on the device"},
    {"cache-host-memory", "SIZE", ALL, SIZE, AT(engine.cache_host_memory),
     .help = "for what the cache has no room for there"},
    {"no-cache", NULL, ALL, FLAG, AT(engine.no_cache), .help = "never reuse the work of an earlier prompt"},
    {"help", NULL, ALL, FLAG, AT(help), .help = "print this text"},
};
/* clang-format on */

/* The options that also have a letter, which is the first of their name. */
static bool has_letter(const struct option_spec *spec) {
    return spec->offset == AT(model) || spec->offset == AT(help);
}

/* ---- Values. strtol and its kin also take spaces, signs, hex and "nan", so the spelling is checked first.
 * ---- */

static bool parse_digits(const char *text, char **end, uint64_t *value) {
    if (!isdigit((unsigned char)text[0])) return false;
    errno = 0;
    *value = strtoull(text, end, 10);
    return errno == 0;
}

static bool parse_decimal(const char *text, char **end, double *value) {
    *value = strtod(text, end);
    return *end > text && (size_t)(*end - text) <= strspn(text, "0123456789.eE+-");
}

static bool parse_integer(const struct option_spec *spec, const char *text, char **end, int32_t *value) {
    uint64_t number;
    if (!parse_digits(text, end, &number) || number < (uint64_t)spec->min || number > (uint64_t)spec->max)
        return false;
    *value = (int32_t)number;
    return true;
}

static bool parse_integers(const struct option_spec *spec, const char *text, struct int_list *list) {
    list->count = 0;
    for (char *end; list->count < MAX_LIST; text = end + 1) {
        if (!parse_integer(spec, text, &end, &list->values[list->count++])) return false;
        if (*end != ',') return *end == '\0';
    }
    return false;
}

static bool parse_choice(const char *choices, const char *text, int *index) {
    for (*index = 0; *choices; ++*index) {
        size_t length = strcspn(choices, "|");
        if (strlen(text) == length && strncasecmp(text, choices, length) == 0) return true;
        choices += length + (choices[length] == '|');
    }
    return false;
}

/* K, M, G and T are powers of 1024, with or without a B or an iB. */
static bool parse_size(const char *text, uint64_t *n_bytes) {
    static const char UNITS[] = "KMGT";
    char *end;
    double value;
    if (!parse_decimal(text, &end, &value)) return false;
    const char *unit = memchr(UNITS, toupper((unsigned char)*end), sizeof UNITS - 1);
    if (unit) {
        value *= (double)(UINT64_C(1024) << 10 * (unit - UNITS));
        end += strcasecmp(end + 1, "iB") == 0 ? 2 : 1;
    }
    if ((*end && strcasecmp(end, "B") != 0) || !(value >= 1 && value <= 0x1p60)) return false;
    *n_bytes = (uint64_t)value;
    return true;
}

static bool append_text(struct text_list *list, const char *text) {
    if (list->count == MAX_TEXTS) return false;
    list->values[list->count++] = text;
    return true;
}

static bool parse_value(const struct option_spec *spec, const char *text, void *field) {
    char *end;
    double *real = field;
    struct seed *seed = field;
    /* As in llama.cpp, -1 is no limit, and a fresh seed. */
    bool is_minus_one = spec->commands & IN(RUN) && strcmp(text, "-1") == 0;
    if (is_minus_one && (spec->offset == AT(max_tokens) || spec->offset == AT(thinking_budget))) {
        *(int32_t *)field = UNSET;
        return true;
    }
    if (is_minus_one && spec->kind == SEED) {
        *seed = (struct seed){0};
        return true;
    }
    switch (spec->kind) {
    case FLAG: *(bool *)field = true; return true;
    case TEXT: *(const char **)field = text; return true;
    case TEXTS: return append_text(field, text);
    case CHOICE: return parse_choice(spec->value, text, field);
    case INTEGER: return parse_integer(spec, text, &end, field) && !*end;
    case INTEGERS: return parse_integers(spec, text, field);
    case REAL: return parse_decimal(text, &end, real) && !*end && *real >= spec->min && *real <= spec->max;
    case SIZE: return parse_size(text, field);
    case SEED: seed->given = true; return parse_digits(text, &end, &seed->value) && !*end;
    }
    return false;
}

static idem_status refuse_value(const struct option_spec *spec, const char *text, idem_error *err) {
    if (spec->kind == TEXTS) /* the text may be a secret */
        return FAIL(err, IDEM_ERR_ARGUMENT, "--%s may be given at most %d times", spec->name, MAX_TEXTS);
    char wanted[128];
    if (spec->kind == CHOICE)
        snprintf(wanted, sizeof wanted, "one of %s", spec->value);
    else if (spec->kind == SIZE)
        snprintf(wanted, sizeof wanted, "a size such as 20G or 512M");
    else if (spec->kind == SEED)
        snprintf(wanted, sizeof wanted, "a whole number from 0 to 2^64 - 1");
    else if (spec->kind == INTEGERS)
        snprintf(wanted, sizeof wanted, "up to %d whole numbers from %.0f to %.0f, separated by commas",
                 MAX_LIST, spec->min, spec->max);
    else
        snprintf(wanted, sizeof wanted, "a %snumber from %.10g to %.10g", spec->kind == REAL ? "" : "whole ",
                 spec->min, spec->max);
    return FAIL(err, IDEM_ERR_ARGUMENT, "--%s takes %s, not '%s'", spec->name, wanted, text);
}

/* ---- Arguments ---- */

/* A name may have several rows. The first one for this command counts, or else one for another command. */
static const struct option_spec *find_name(enum command_id id, const char *name, size_t length) {
    const struct option_spec *found = NULL;
    for (const struct option_spec *spec = OPTIONS; spec < OPTIONS + COUNT_OF(OPTIONS); spec++) {
        if (strlen(spec->name) != length || memcmp(name, spec->name, length) != 0) continue;
        if (spec->commands & IN(id)) return spec;
        found = spec;
    }
    return found;
}

/* `arg` is "--name" or "-n", in its first `length` bytes. */
static const struct option_spec *find_option(enum command_id id, const char *arg, size_t length) {
    if (arg[1] == '-') return find_name(id, arg + 2, length - 2);
    for (const struct option_spec *spec = OPTIONS; spec < OPTIONS + COUNT_OF(OPTIONS); spec++)
        if (length == 2 && has_letter(spec) && arg[1] == spec->name[0]) return spec;
    return NULL;
}

/* Takes the option at args[*at], and its value, which follows "=" or is the next argument. */
static idem_status take_option(enum command_id id, char **args, int n_args, int *at, struct options *options,
                               idem_error *err) {
    const char *arg = args[*at];
    size_t length = strcspn(arg, "=");
    const struct option_spec *spec = find_option(id, arg, length);
    if (!spec) return FAIL(err, IDEM_ERR_ARGUMENT, "unknown option '%.*s'", (int)length, arg);
    if (!(spec->commands & IN(id)))
        return FAIL(err, IDEM_ERR_ARGUMENT, "--%s belongs to another command", spec->name);
    const char *text = arg[length] ? arg + length + 1 : "";
    bool is_flag = spec->kind == FLAG;
    if (is_flag && arg[length]) return FAIL(err, IDEM_ERR_ARGUMENT, "--%s takes no value", spec->name);
    if (!is_flag && !arg[length]) {
        if (++*at == n_args)
            return FAIL(err, IDEM_ERR_ARGUMENT, "--%s needs a value: %s", spec->name, spec->value);
        text = args[*at];
    }
    return parse_value(spec, text, (char *)options + spec->offset) ? IDEM_OK : refuse_value(spec, text, err);
}

static idem_status take_operand(const struct command *command, const char *arg, struct options *options,
                                idem_error *err) {
    if (!command->operand)
        return FAIL(err, IDEM_ERR_ARGUMENT, "unexpected argument '%s'; a model is given with -m", arg);
    if (options->operand)
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "unexpected argument '%s': give one %s, in quotes if it has spaces", arg,
                    command->operand);
    options->operand = arg;
    return IDEM_OK;
}

static idem_status check_combination(const struct command *command, const struct options *options,
                                     idem_error *err) {
    const char *problem = NULL;
    if (options->model && options->shape)
        problem = "give -m or --shape, not both";
    else if (command->needs_model && !options->model && !options->shape)
        problem = "no model: give -m MODEL, or --shape NAME for random weights";
    else if (options->lora && !options->model && !options->shape)
        problem = "--lora needs the model that it adapts: give -m MODEL";
    else if (options->raw && (options->system || options->think))
        problem = "--raw skips the chat template, which --system and --think need";
    else if (options->raw && options->chat_template)
        problem = "--raw skips the chat template, so --chat-template would do nothing";
    else if (options->raw && options->thinking_budget != UNSET)
        problem = "--raw skips the chat template, which --thinking-budget needs";
    else if (options->batch && options->operand)
        problem = "--batch reads its prompts from FILE, so give no PROMPT";
    else if (options->output && !options->batch)
        problem = "--output is for --batch";
    else if (options->schema && options->regex)
        problem = "give --schema or --regex, not both";
    else if (options->top && (options_compare(options) || options->window || options->format == FORMAT_TEXT))
        problem = "--top adds to the replies to JSON Lines; plain text and comparisons have none";
    else if (options->window && options->format == FORMAT_JSONL)
        problem = "--window is for plain text";
    else if (options->engine.cache_dir && options->engine.no_cache)
        problem = "give --cache-dir or --no-cache, not both";
    else if (options->engine.cache_dir_size && !options->engine.cache_dir)
        problem = "--cache-dir-size needs --cache-dir";
    else if (options->mtp && !options_may_use_mtp(options))
        problem = "--mtp is for --draft auto or mtp";
    else if (options->no_vision && (options->engine.vision == IDEM_ON || options->image_tokens))
        problem =
            "--no-vision leaves out the tower, which --vision, --image, --image-tokens and --mmproj need";
    else if (options->images.count && options->batch)
        problem = "--batch takes its images from its lines, so give no --image";
    else if (options->split.count > IDEM_MAX_DEVICES)
        problem = "--split has more counts than there can be devices";
    return problem ? FAIL(err, IDEM_ERR_ARGUMENT, "%s", problem) : IDEM_OK;
}

/* One call, since other threads may be logging. */
static void print_notice(void *user, const char *message) {
    (void)user;
    fprintf(stderr, "idem: %s\n", message);
}

idem_status options_parse(enum command_id id, const struct command *command, char **args, int n_args,
                          struct options *options, idem_error *err) {
    *options = (struct options){.max_tokens = UNSET,
                                .top_k = UNSET,
                                .temperature = UNSET,
                                .top_p = UNSET,
                                .min_p = UNSET,
                                .repetition_penalty = UNSET,
                                .thinking_budget = UNSET,
                                .compare = UNSET,
                                .compare_kv = UNSET,
                                .engine.draft =
                                    IN(id) & GENERATING && id != BENCH ? IDEM_DRAFT_AUTO : IDEM_DRAFT_OFF,
                                .engine.on_notice = print_notice,
                                .host = "127.0.0.1",
                                .port = 8080,
                                .timeout = 120,
                                .prompts = {{512}, 1},
                                .sequences = {{1}, 1},
                                .generate = 32,
                                .repeat = 3};
    bool only_operands = false;
    for (int at = 0; at < n_args && !options->help; at++) {
        if (only_operands || args[at][0] != '-' || !args[at][1])
            TRY(take_operand(command, args[at], options, err));
        else if (strcmp(args[at], "--") == 0)
            only_operands = true;
        else
            TRY(take_option(id, args, n_args, &at, options, err));
    }
    memcpy(options->engine.split, options->split.values, sizeof options->engine.split);
    if (options->vision || options->mmproj || options->images.count) options->engine.vision = IDEM_ON;
    options->no_vision |= id == TOKENIZE || (id == BENCH && options->engine.vision != IDEM_ON);
    return options->help ? IDEM_OK : check_combination(command, options, err);
}

/* ---- Help ---- */

static void print_options(const char *title, enum command_id id, bool common) {
    for (const struct option_spec *spec = OPTIONS; spec < OPTIONS + COUNT_OF(OPTIONS); spec++) {
        if (!(spec->commands & IN(id)) || (spec->commands == ALL) != common) continue;
        if (find_name(id, spec->name, strlen(spec->name)) != spec) continue;
        if (title) printf("\n%s:\n", title);
        title = NULL;
        char letter[8] = "", usage[64];
        if (has_letter(spec)) snprintf(letter, sizeof letter, "-%c, ", spec->name[0]);
        snprintf(usage, sizeof usage, "%s--%s %s", letter, spec->name, spec->value ? spec->value : "");
        printf("  %-35s %s\n", usage, spec->help);
    }
}

void options_print_help(enum command_id id, const struct command *command) {
    printf("Usage: idem %s %s [OPTIONS]", command->name, command->needs_model ? "-m MODEL" : "[-m MODEL]");
    if (command->operand) printf(" [%s]", command->operand);
    printf("\n\n%s.\n", command->summary);
    print_options("Options", id, false);
    print_options("Common options", id, true);
}

/* The command line. */
#ifndef IDEM_CLI_OPTIONS_H
#define IDEM_CLI_OPTIONS_H

#include "base/error.h"

enum command_id { RUN, SCORE, VERIFY, TOKENIZE, SERVE, BENCH, CHECK, INFO, N_COMMANDS };
enum input_format { FORMAT_AUTO, FORMAT_JSONL, FORMAT_TEXT };
enum { MAX_LIST = 32, MAX_TEXTS = 256, UNSET = -1 };

struct int_list {
    int32_t values[MAX_LIST];
    int count;
};

/* The values of an option that may be given several times. */
struct text_list {
    const char *values[MAX_TEXTS];
    size_t count;
};

struct seed {
    uint64_t value;
    bool given;
};

/* Where zero is a value that can be given, an option that was not given is UNSET. */
struct options {
    const char *operand; /* PROMPT or FILE */
    const char *model, *shape, *lora, *chat_template, *mtp, *mmproj;
    bool vision, no_vision;
    int32_t image_tokens;
    struct text_list images; /* run, bench */
    double yarn;
    idem_engine_options engine;
    struct int_list split; /* on its way to `engine` */
    bool help, json;
    /* run */
    bool raw, ignore_eos;
    const char *system;
    idem_switch think;
    int32_t max_tokens, min_tokens, top_k, thinking_budget;
    double temperature, top_p, min_p, repetition_penalty;
    struct int_list stop_token_ids;
    const char *schema, *regex, *batch, *output;
    struct seed seed;
    /* score */
    enum input_format format;
    int32_t top, window;
    int compare;    /* an idem_math */
    int compare_kv; /* an idem_kv */
    const char *compare_model;
    /* serve */
    const char *host;
    struct text_list api_keys, origins;
    int32_t port, timeout;
    /* bench */
    struct int_list prompts, sequences;
    int32_t generate, repeat;
    bool profile;
    /* check */
    idem_check_size size;
    const char *only;
    bool report;
};

static inline bool options_compare(const struct options *options) {
    return options->compare != UNSET || options->compare_kv != UNSET || options->compare_model;
}

static inline bool options_may_use_mtp(const struct options *options) {
    return options->engine.draft == IDEM_DRAFT_AUTO || options->engine.draft == IDEM_DRAFT_MTP;
}

struct command {
    const char *name;
    const char *operand; /* NULL if it takes none */
    bool needs_model;
    const char *summary;
    int (*main)(const struct options *options); /* returns the exit status */
};

/* Parses the arguments that follow a command's name. Any failure is bad usage. */
idem_status options_parse(enum command_id id, const struct command *command, char **args, int n_args,
                          struct options *options, idem_error *err);
void options_print_help(enum command_id id, const struct command *command);

#endif

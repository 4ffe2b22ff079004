#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "cli/cli.h"

static const struct command COMMANDS[N_COMMANDS] = {
    [RUN] = {"run", "PROMPT", true, "Answers a prompt or piped text, or chats if there is neither", run_main},
    [SCORE] = {"score", "FILE", true, "Gives the logprobs of JSON Lines, or the perplexity of plain text",
               score_main},
    [VERIFY] = {"verify", "FILE", true, "Checks replies bit for bit, reading each once", verify_main},
    [TOKENIZE] = {"tokenize", "FILE", true, "Turns text into a JSON array of token ids", tokenize_main},
    [SERVE] = {"serve", NULL, true, "Serves the model over HTTP, to OpenAI's and Anthropic's clients",
               serve_main},
    [BENCH] = {"bench", NULL, true, "Measures prefill and decode speed", bench_main},
    [CHECK] = {"check", NULL, false, "Tests this device's operations, then that results are exact",
               check_main},
    [INFO] = {"info", NULL, false, "Shows the devices, and a model's shape, memory plan and fingerprint",
              info_main},
};

static void print_usage(FILE *stream) {
    fputs("Usage: idem COMMAND [OPTIONS]\n\n"
          "Runs language models. A token's logits depend only on the tokens before it.\n\n",
          stream);
    for (int id = 0; id < N_COMMANDS; id++)
        fprintf(stream, "  %-10s%s\n", COMMANDS[id].name, COMMANDS[id].summary);
    fputs("\n`idem COMMAND --help` lists a command's options; `idem --version` prints the version.\n",
          stream);
}

static int run_command(const char *name, char **args, int n_args) {
    enum command_id id = 0;
    while (id < N_COMMANDS && strcmp(COMMANDS[id].name, name) != 0) id++;
    if (id == N_COMMANDS) {
        notice("unknown command '%s'; see `idem --help`", name);
        return EXIT_USAGE;
    }
    struct options options;
    idem_error err;
    if (options_parse(id, &COMMANDS[id], args, n_args, &options, &err) != IDEM_OK) {
        notice("%s; see `idem %s --help`", err.message, name);
        return EXIT_USAGE;
    }
    if (!options.help) return COMMANDS[id].main(&options);
    options_print_help(id, &COMMANDS[id]);
    return EXIT_SUCCESS;
}

/* Each file of a model stays open, and a split one may have more than the usual soft limit of 1024. */
static void allow_many_files(void) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    allow_many_files();
    int code = EXIT_SUCCESS;
    if (strcmp(argv[1], "--version") == 0)
        printf("idem %s\n", idem_version());
    else if (strcmp(argv[1], "help") == 0 && argc > 2)
        code = run_command(argv[2], (char *[]){"--help"}, 1);
    else if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0 || strcmp(argv[1], "help") == 0)
        print_usage(stdout);
    else
        code = run_command(argv[1], argv + 2, argc - 2);
    idem_error err;
    return code == EXIT_SUCCESS ? exit_status(flush_output(&err), &err) : code;
}

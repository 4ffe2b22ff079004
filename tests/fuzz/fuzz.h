/* The fuzzing harness. A target is a file fuzz_NAME.c that defines the first two functions below.
 *
 * An input may hold several parts, such as the files of a directory, with FUZZ_SEPARATOR between them. A part
 * that is JSON is mostly changed value by value, and gains the keys that the code has looked for. */
#ifndef IDEM_TESTS_FUZZ_FUZZ_H
#define IDEM_TESTS_FUZZ_FUZZ_H

#include "base/error.h"
#include "text/tokenizer/unicode.h"

#define FUZZ_SEPARATOR "\n--part--\n"

/* Tries one input, and says whether the code under test accepted it. */
bool fuzz_one(struct view input);
/* Calls fuzz_seed with each of the inputs to start from. fuzz_one must accept them all. */
void fuzz_seeds(void);

void fuzz_seed(struct view input);
/* Takes the next part off the front of *rest. It is empty if there are no more. */
struct view fuzz_part(struct view *rest);

/* A folder of this process, which is deleted at its end, and the path of a name in it. */
struct fuzz_path {
    char text[512];
};
struct fuzz_path fuzz_path(const char *name);
/* Writes a file there: the content, then the zeros. An empty file is deleted instead. */
void fuzz_write(const char *name, struct view content, size_t n_zeros);

/* A broken REQUIRE is a finding. */
#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))
_Noreturn void fuzz_fail(const char *file, int line, const char *what);
/* Is the status IDEM_OK? If not, requires that err has it, with a message of one line of UTF-8. */
bool fuzz_succeeded(idem_status status, const idem_error *err);

/* ---- For the drivers: libFuzzer, and replay.c ---- */

/* With --seeds=FOLDER, writes the seeds there. Requires that they are accepted in any case. */
int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#endif

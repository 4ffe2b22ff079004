/* sgpr_waits IN.s OUT.s
 * Adds to RDNA4 assembly the waits that these cards need and that clang 19 does not know of.
 *
 * Once a vector instruction has read a scalar register, a later write to it can go unseen by the next ALU
 * instruction that reads it, unless s_wait_alu comes between. LLVM inserts those waits from version 20. This
 * is coarser, and errs towards waiting: every register counts as having been read, every operand as an input,
 * and after a label every register as just written. */
#include <ctype.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { VCC = 106, TTMP = 108, N_REGISTERS = 128, MAX_LINE = 1024 };

/* The fields of s_wait_alu, each of which waits when it is zero. */
enum { SA_SDST = 0x1, VA_VCC = 0x2, VA_SDST = 0xE00, NO_WAIT = 0xFFFF };

struct state {
    int pending[N_REGISTERS]; /* the fields that a reader must wait on */
    int pc_shift;             /* bytes inserted since s_getpc_b64, from which the offset of a symbol counts */
};

struct registers {
    int first, last; /* none if first > last */
};

static void need(bool ok, const char *subject, const char *problem) {
    if (ok) return;
    fprintf(stderr, "sgpr_waits: %s: %s\n", subject, problem);
    exit(1);
}

static bool starts(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* The scalar registers that a word names: s4, s[4:7], ttmp9, vcc_lo. */
static struct registers named(const char *word) {
    if (starts(word, "vcc")) return (struct registers){VCC, VCC + 1};
    bool is_ttmp = starts(word, "ttmp");
    const char *number = word + (is_ttmp ? strlen("ttmp") : 1);
    if (!is_ttmp && *word != 's') return (struct registers){1, 0};
    number += *number == '[';
    if (!isdigit((unsigned char)*number)) return (struct registers){1, 0};
    char *end;
    long base = is_ttmp ? TTMP : 0, first = base + strtol(number, &end, 10);
    long last = *end == ':' ? base + strtol(end + 1, NULL, 10) : first;
    need(last < N_REGISTERS, word, "there is no such register");
    return (struct registers){(int)first, (int)last};
}

static int vector_field(int reg) { return reg == VCC || reg == VCC + 1 ? VA_VCC : VA_SDST; }

static bool reads_vcc_unnamed(const char *line) {
    return strstr(line, "s_cbranch_vcc") || strstr(line, "v_dual_cndmask") || strstr(line, "v_div_fmas");
}

/* Returns the fields that an ALU instruction must wait on, and notes what it writes. */
static int take_instruction(struct state *s, const char *line) {
    char copy[MAX_LINE];
    snprintf(copy, sizeof copy, "%.*s", (int)strcspn(line, ";"), line);
    int fields = reads_vcc_unnamed(copy) ? s->pending[VCC] : 0;
    const char *separators = " \t\n,|-()", *name = strtok(copy, separators);
    bool is_vector = name[0] == 'v',
         has_carry = is_vector && (strstr(name, "_co_") || starts(name, "v_div_scale"));
    struct registers results[2] = {{1, 0}, {1, 0}};
    const char *word;
    for (int i = 0; (word = strtok(NULL, separators)); i++) {
        struct registers operand = named(word);
        for (int reg = operand.first; reg <= operand.last; reg++) fields |= s->pending[reg];
        if (i <= has_carry) results[i] = operand;
    }
    for (int reg = 0; reg < N_REGISTERS; reg++) s->pending[reg] &= ~fields;
    for (int i = 0; i < 2; i++)
        for (int reg = results[i].first; reg <= results[i].last; reg++)
            s->pending[reg] = is_vector ? vector_field(reg) : SA_SDST;
    return fields;
}

static void copy_line(struct state *s, const char *line, FILE *out) {
    bool is_label = !isspace((unsigned char)line[0]) && line[0] != ';';
    for (int reg = 0; is_label && reg < N_REGISTERS; reg++) s->pending[reg] = SA_SDST | vector_field(reg);
    const char *text = line + strspn(line, " \t");
    bool is_load = starts(text, "s_load") || starts(text, "s_buffer");
    int fields =
        !is_label && !is_load && (starts(text, "s_") || starts(text, "v_")) ? take_instruction(s, text) : 0;
    if (fields) {
        fprintf(out, "\ts_wait_alu 0x%x\n", NO_WAIT & ~fields);
        s->pc_shift += 4;
    }
    if (starts(text, "s_getpc")) s->pc_shift = 0;
    if (strstr(text, "rel32@"))
        fprintf(out, "%.*s+%d\n", (int)strcspn(line, ";\n"), line, s->pc_shift);
    else
        fputs(line, out);
}

int main(int argc, char **argv) {
    need(argc == 3, "usage", "sgpr_waits IN.s OUT.s");
    FILE *in = fopen(argv[1], "r");
    need(in, argv[1], "cannot open it");
    FILE *out = fopen(argv[2], "w");
    need(out, argv[2], "cannot open it");
    struct state state = {0};
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, in) > 0;) copy_line(&state, line, out);
    free(line);
    need(feof(in) && fclose(in) == 0, argv[1], "cannot read all of it");
    need(!ferror(out) && fclose(out) == 0, argv[2], "cannot write");
    return 0;
}

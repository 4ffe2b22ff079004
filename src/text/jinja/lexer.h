/* A template's source as lexemes, with white space trimmed as under Jinja's trim_blocks and lstrip_blocks. */
#ifndef IDEM_TEXT_JINJA_LEXER_H
#define IDEM_TEXT_JINJA_LEXER_H

#include "text/jinja/value.h"

enum lexeme_kind {
    LEXEME_END,
    LEXEME_DATA,     /* text outside the tags */
    LEXEME_CONSTANT, /* a string or a number */
    LEXEME_NAME,
    LEXEME_SIGN /* an operator, a bracket, or one of {{ }} {% %} */
};

struct lexeme {
    enum lexeme_kind kind;
    struct view spelling;
    struct value value; /* of data or a constant */
};

struct lexer {
    struct run *run; /* its line is that of `next` */
    struct lexeme next;
    struct view source;
    size_t at;
    size_t n_counted;    /* bytes whose line ends are in the run's line */
    const char *tag_end; /* of the tag that is open, or NULL */
    size_t n_brackets;   /* that are open in it */
};

/* Copies the source, and reads the first lexeme. */
void lexer_start(struct lexer *lexer, struct run *run, struct view source);
/* Returns `next`, and reads the one after it. */
struct lexeme lexer_take(struct lexer *lexer);

#endif

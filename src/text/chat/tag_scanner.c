#include "text/chat/tag_scanner.h"

#include "text/chat/tools.h"

enum { MAX_GAP_BYTES = 64 };

void scan_text(struct scanner *scanner, const char *text) {
    for (; *text && scanner->match == MATCH_YES; text++) {
        if (scanner->at == scanner->text.size)
            scanner->match = MATCH_MAYBE;
        else if (scanner->text.data[scanner->at++] != *text)
            scanner->match = MATCH_NO;
    }
}

static struct view scan_run(struct scanner *scanner, bool (*belongs)(char), size_t most_bytes) {
    size_t start = scanner->at;
    while (scanner->match == MATCH_YES && scanner->at < scanner->text.size &&
           scanner->at - start < most_bytes && belongs(scanner->text.data[scanner->at]))
        scanner->at++;
    return view_slice(scanner->text, start, scanner->at);
}

static bool is_newline(char byte) { return byte == '\n'; }

void scan_newline(struct scanner *scanner) { scan_run(scanner, is_newline, 1); }

void scan_gap(struct scanner *scanner) { scan_run(scanner, is_blank, MAX_GAP_BYTES); }

struct view scan_named_tag(struct scanner *scanner, const char *start) {
    scan_gap(scanner);
    scan_text(scanner, start);
    struct view name = scan_run(scanner, is_name_byte, IDEM_MAX_NAME);
    scan_text(scanner, ">");
    if (scanner->match == MATCH_YES && name.size == 0) scanner->match = MATCH_NO;
    return name;
}

/* Models sometimes leave out </function>. */
struct view scan_next_key(struct scanner *scanner) {
    struct scanner argument = *scanner;
    struct view key = scan_named_tag(&argument, "<parameter=");
    scan_gap(scanner);
    struct scanner function = *scanner;
    scan_text(&function, "</function>");
    scan_text(scanner, "</tool_call>");
    if (function.match > scanner->match) *scanner = function;
    if (argument.match <= scanner->match) return view_of("");
    *scanner = argument;
    return key;
}

#include "text/chat/markdown.h"

enum { MIN_FENCE = 3, CODE_COLUMNS = 4 };

static void end_run(struct markdown_line *line) {
    struct fence run = line->run;
    line->run.length = 0;
    if (run.length == 0) return;
    if (line->run_is_first && run.length >= MIN_FENCE)
        line->lead = run;
    else if (run.mark == '`' && line->lead.mark == '`')
        line->lead.length = 0; /* a span such as ```ls```, and no fence */
    if (run.mark != '`') return;
    if (line->n_ticks == 0)
        line->n_ticks = run.length;
    else if (line->n_ticks == run.length)
        line->n_ticks = 0;
}

static void end_line(struct markdown *markdown) {
    struct fence lead = markdown->line.lead, *fence = &markdown->fence;
    if (fence->length == 0)
        *fence = lead;
    else if (lead.mark == fence->mark && lead.length >= fence->length && !markdown->line.has_info)
        fence->length = 0;
    markdown->line = (struct markdown_line){0};
}

static void read_byte(struct markdown_line *line, char byte) {
    if (line->run.length && byte == line->run.mark) {
        line->run.length++;
        return;
    }
    end_run(line);
    if (is_blank(byte)) {
        if (!line->has_ink) line->n_columns += byte == '\t' ? CODE_COLUMNS : byte == ' ';
        return;
    }
    line->is_quoted |= !line->has_ink && byte == '>';
    line->has_info |= line->is_past_margin;
    line->has_ink = true;
    if (byte == '`' || byte == '~') {
        line->run = (struct fence){byte, 1};
        line->run_is_first = !line->is_past_margin;
    }
    line->is_past_margin |= !byte || !strchr(">-*+.)0123456789", byte);
}

void markdown_read(struct markdown *markdown, struct view text) {
    for (size_t i = 0; i < text.size; i++) {
        read_byte(&markdown->line, text.data[i]);
        if (text.data[i] == '\n') end_line(markdown);
    }
}

bool markdown_shows_example(const struct markdown *markdown) {
    struct markdown_line line = markdown->line;
    end_run(&line);
    bool is_indented = !line.has_ink && line.n_columns >= CODE_COLUMNS;
    return markdown->fence.length || line.lead.length || line.n_ticks || line.is_quoted || is_indented;
}

#include "grammar/schema/translator.h"

#include "base/json/python.h"
#include "grammar/regular/automaton.h"
#include "grammar/schema/numbers.h"
#include "grammar/schema/validate.h"

struct task {
    rule owner;
    enum syntax syntax;
    struct conjunction all;
};

rule translator_rule(struct translator *translator, const struct conjunction *all, enum syntax syntax) {
    uintptr_t key[2 + MAX_MEMBERS] = {'S', 2 * (uintptr_t)syntax + all->allows_nothing};
    for (size_t i = 0; i < all->n_members; i++) key[2 + i] = (uintptr_t)all->members[i];
    translator->ebnf->failed |= all->is_too_long;
    struct task task = {.syntax = syntax, .all = *all};
    if (ebnf_share(translator->ebnf, key, (2 + all->n_members) * sizeof *key, &task.owner) &&
        !all->allows_nothing)
        buffer_append(&translator->queue, &task, sizeof task);
    return task.owner;
}

rule translator_gap(struct translator *translator) {
    rule gap;
    if (!ebnf_share(translator->ebnf, "gap", 3, &gap)) return gap;
    ebnf_add(translator->ebnf, gap, "\"\"");
    ebnf_add(translator->ebnf, gap, "\" \"");
    ebnf_add(translator->ebnf, gap, "\"\\n\" [ \\t]{0,32}");
    return gap;
}

/* ---- Listed values ---- */

bool translator_allows(struct translator *translator, const struct conjunction *all, json_t *value,
                       const json_t *source) {
    const struct validator validator = {&translator->ebnf->terms, all->root, source, value};
    for (size_t i = 0; i < all->n_members; i++)
        if (schema_find_violation(&validator, all->members[i], value)) return false;
    return !all->allows_nothing;
}

json_t *translator_list_values(struct translator *translator, const struct conjunction *all) {
    json_t *only = conjunction_get(all, "const"), *list = conjunction_get(all, "enum");
    if (!only && !list) return NULL;
    json_t *values = json_array();
    for (size_t i = 0; i < (only ? 1 : json_array_size(list)) && !ebnf_has_failed(translator->ebnf); i++) {
        json_t *value = only ? only : json_array_get(list, i);
        if (translator_allows(translator, all, value, only ? NULL : list))
            translator->ebnf->failed |= json_array_append(values, value) != 0;
    }
    return values;
}

void translator_append_value(struct translator *translator, json_t *value, enum syntax syntax) {
    struct buffer text = {0};
    (syntax == SYNTAX_VALUE ? python_json_append_text : python_json_append)(&text, value, KEYS_AS_GIVEN);
    translator->ebnf->failed |= text.failed;
    ebnf_append_text(translator->ebnf, (struct view){text.data, text.size});
    buffer_free(&text);
}

static void add_parameters(struct translator *translator, rule owner, json_t *arguments) {
    const char *name;
    json_t *value;
    ebnf_add(translator->ebnf, owner, "\"\"");
    json_object_foreach(arguments, name, value) {
        ebnf_append(translator->ebnf, "\"<parameter=\"");
        ebnf_append_text(translator->ebnf, view_of(name));
        ebnf_append(translator->ebnf, "\">\\n\"");
        translator_append_value(translator, value, SYNTAX_VALUE);
        ebnf_append(translator->ebnf, "\"\\n</parameter>\\n\"");
    }
}

/* Starts an alternative for a value. The rule of a bare value starts with the end of its tag: see strings.c.
 */
static void start_value(struct translator *translator, const struct task *task) {
    ebnf_add(translator->ebnf, task->owner, "%s", task->syntax == SYNTAX_VALUE ? "\">\\n\"" : "");
}

static void add_listed(struct translator *translator, const struct task *task, const json_t *values) {
    for (size_t i = 0; i < json_array_size(values); i++) {
        json_t *value = json_array_get(values, i);
        if (task->syntax != SYNTAX_PARAMETERS) {
            start_value(translator, task);
            translator_append_value(translator, value, task->syntax);
        } else if (json_is_object(value)) {
            add_parameters(translator, task->owner, value);
        }
    }
}

/* ---- Types ---- */

static void add_rule_as_value(struct translator *translator, const struct task *task, rule value) {
    start_value(translator, task);
    ebnf_append(translator->ebnf, "@%d", value);
}

/* Qwen's templates write a bare value as Python prints it, so models know both spellings. */
static void add_word(struct translator *translator, const struct task *task, const char *json,
                     const char *python) {
    start_value(translator, task);
    if (task->syntax == SYNTAX_VALUE)
        ebnf_append(translator->ebnf, "(\"%s\" | \"%s\")", json, python);
    else
        ebnf_append(translator->ebnf, "\"%s\"", json);
}

static void add_types(struct translator *translator, const struct task *task, unsigned types) {
    struct ebnf *ebnf = translator->ebnf;
    if (types & TYPE_NULL) add_word(translator, task, "null", "None");
    if (types & TYPE_BOOLEAN) {
        add_word(translator, task, "true", "True");
        add_word(translator, task, "false", "False");
    }
    if (types & TYPE_INTEGER) {
        term numbers = numbers_term(&ebnf->terms, &task->all, !(types & TYPE_FRACTION));
        add_rule_as_value(translator, task, automaton_rule(ebnf, numbers, SPELL_PLAIN));
    }
    if (types & TYPE_STRING) strings_add(translator, task->owner, &task->all, task->syntax);
    if (!(types & (TYPE_ARRAY | TYPE_OBJECT))) return;
    rule containers = ebnf_new_rules(ebnf, 1);
    if (types & TYPE_ARRAY) arrays_add(translator, containers, &task->all);
    if (types & TYPE_OBJECT) objects_add(translator, containers, &task->all, SYNTAX_JSON);
    add_rule_as_value(translator, task, containers);
}

static void add_branches(struct translator *translator, const struct task *task, const json_t *branches) {
    for (size_t i = 0; i < json_array_size(branches); i++) {
        struct conjunction branch = task->all;
        conjunction_add(&branch, json_array_get(branches, i));
        rule chosen = translator_rule(translator, &branch, task->syntax);
        ebnf_add(translator->ebnf, task->owner, "@%d", chosen);
    }
}

static void fill(struct translator *translator, const struct task *task) {
    json_t *values = translator_list_values(translator, &task->all);
    const json_t *branches = conjunction_open_choice(&task->all);
    unsigned types = conjunction_types(&task->all);
    if (values)
        add_listed(translator, task, values);
    else if (branches)
        add_branches(translator, task, branches);
    else if (task->syntax != SYNTAX_PARAMETERS) /* a bare string may spell any value */
        add_types(translator, task, task->syntax == SYNTAX_VALUE && types == TYPE_ANY ? TYPE_STRING : types);
    else if (types & TYPE_OBJECT)
        objects_add(translator, task->owner, &task->all, SYNTAX_PARAMETERS);
    json_decref(values);
}

void translator_finish(struct translator *translator) {
    for (size_t i = 0; i < translator->queue.size / sizeof(struct task) && !ebnf_has_failed(translator->ebnf);
         i++) {
        const struct task task = ((const struct task *)translator->queue.data)[i];
        fill(translator, &task);
    }
    translator->ebnf->failed |= translator->queue.failed;
    buffer_free(&translator->queue);
}

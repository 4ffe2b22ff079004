/* Running a syntax tree. */
#include "text/jinja/builtins.h"
#include "text/jinja/jinja.h"
#include "text/jinja/print.h"
#include "text/jinja/syntax.h"

/* ---- Variables ---- */

struct local {
    size_t symbol;
    struct value value;
};

/* What a loop's turn, a macro's call or a captured block sets lasts as long as it does. */
struct scope {
    size_t first_own;     /* local */
    size_t first_visible; /* a macro does not see the locals of its caller */
    bool is_local;
};

struct renderer {
    struct run *run;
    const struct jinja_template *template;
    struct value *globals; /* by symbol */
    struct local *locals;  /* a stack */
    size_t n_locals, capacity;
    struct scope scope;
    struct text out;
};

/* Returns the scope to go back to. */
static struct scope open_scope(struct renderer *renderer) {
    struct scope outer = renderer->scope;
    renderer->scope = (struct scope){renderer->n_locals, outer.first_visible, true};
    return outer;
}

static void close_scope(struct renderer *renderer, struct scope outer) {
    renderer->n_locals = renderer->scope.first_own;
    renderer->scope = outer;
}

static struct value *find_local(struct renderer *renderer, size_t symbol, size_t first) {
    run_step_over(renderer->run, renderer->n_locals - first);
    for (size_t i = renderer->n_locals; i > first; i--)
        if (renderer->locals[i - 1].symbol == symbol) return &renderer->locals[i - 1].value;
    return NULL;
}

static void set_variable(struct renderer *renderer, size_t symbol, struct value value) {
    struct value *known = renderer->scope.is_local ? find_local(renderer, symbol, renderer->scope.first_own)
                                                   : &renderer->globals[symbol];
    if (known) {
        *known = value;
        return;
    }
    if (renderer->n_locals == renderer->capacity) {
        renderer->capacity *= 2;
        struct local *locals = run_alloc(renderer->run, renderer->capacity * sizeof *locals);
        renderer->locals = memcpy(locals, renderer->locals, renderer->n_locals * sizeof *locals);
    }
    renderer->locals[renderer->n_locals++] = (struct local){symbol, value};
}

static struct value get_variable(struct renderer *renderer, size_t symbol) {
    const struct value *local = find_local(renderer, symbol, renderer->scope.first_visible);
    return local ? *local : renderer->globals[symbol];
}

/* ---- Expressions ---- */

enum flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE };

static struct value evaluate(struct renderer *renderer, const struct node *node);
static enum flow execute(struct renderer *renderer, const struct node *statements);

static struct value capture(struct renderer *renderer, const struct node *body) {
    struct text before = renderer->out;
    struct scope outer = open_scope(renderer);
    renderer->out = text_of("");
    execute(renderer, body);
    struct text written = renderer->out;
    renderer->out = before;
    close_scope(renderer, outer);
    return value_text(written);
}

static struct value call_macro(struct renderer *renderer, const struct node *macro, const struct call *call) {
    struct scope outer = open_scope(renderer);
    renderer->scope.first_visible = renderer->scope.first_own;
    size_t index = 0, n_bound = 0;
    for (const struct node *parameter = macro->items; parameter; parameter = parameter->next, index++) {
        const struct value *given = index < call->n_args ? &call->args[index] : NULL;
        if (!given && call->keywords) given = dict_find(renderer->run, call->keywords, parameter->constant);
        n_bound += given != NULL;
        struct value value = given ? *given : value_undefined(parameter->constant.text.view);
        if (!given && parameter->right) value = evaluate(renderer, parameter->right);
        set_variable(renderer, parameter->symbol, value);
    }
    if (n_bound < call->n_args + (call->keywords ? call->keywords->keys.size : 0))
        RUN_WRONG(renderer->run, "the macro '%.*s' does not take these arguments",
                  TEXT_EXCERPT(macro->left->constant.text, 80));
    struct value written = capture(renderer, macro->body);
    close_scope(renderer, outer);
    return written;
}

static void add_keywords(struct renderer *renderer, const struct node *node, struct dict *keywords) {
    struct value value = evaluate(renderer, node->left);
    if (node->constant.kind != VALUE_ABSENT) {
        dict_set(renderer->run, keywords, node->constant, value);
        return;
    }
    if (value.kind != VALUE_DICT) value_fail(renderer->run, "take for a mapping", value);
    for (size_t i = 0; i < value.dict->keys.size; i++)
        dict_set(renderer->run, keywords, value.dict->keys.items[i], value.dict->values.items[i]);
}

static struct value evaluate_call(struct renderer *renderer, const struct node *node) {
    struct run *run = renderer->run;
    struct value few[MAX_PARAMETERS];
    size_t n_items = 0;
    for (const struct node *item = node->items; item; item = item->next) n_items++;
    struct value *args = n_items <= COUNT_OF(few) ? few : run_alloc(run, n_items * sizeof *args);
    struct dict keywords = {0};
    struct call call = {run, evaluate(renderer, node->left), .args = args};
    for (const struct node *item = node->items; item; item = item->next) {
        if (item->kind == NODE_KEYWORD)
            add_keywords(renderer, item, &keywords);
        else
            args[call.n_args++] = evaluate(renderer, item);
    }
    if (keywords.keys.size) call.keywords = &keywords;
    run->line = node->line;
    if (node->kind == NODE_BUILTIN) return builtin_call(node->builtin, call);
    if (call.self.kind == VALUE_FUNCTION) return builtin_call(call.self.function, call);
    if (call.self.kind != VALUE_MACRO) value_fail(run, "call", call.self);
    return call_macro(renderer, call.self.macro, &call);
}

static struct value evaluate_collection(struct renderer *renderer, const struct node *node) {
    struct list items = {0};
    for (const struct node *item = node->items; item; item = item->next)
        list_append(renderer->run, &items, evaluate(renderer, item));
    if (node->kind != NODE_DICT) return value_list(node->kind == NODE_LIST ? VALUE_LIST : VALUE_TUPLE, items);
    struct value made = value_new_dict(renderer->run);
    for (size_t i = 0; i + 1 < items.size; i += 2)
        dict_set(renderer->run, made.dict, items.items[i], items.items[i + 1]);
    return made;
}

static struct value evaluate_slice(struct renderer *renderer, const struct node *node, struct value owner) {
    struct value start = evaluate(renderer, node->items);
    struct value stop = evaluate(renderer, node->items->next);
    struct value step = evaluate(renderer, node->items->next->next);
    return value_slice(renderer->run, owner, start, stop, step);
}

/* Those that start by evaluating their left side. */
static struct value evaluate_operator(struct renderer *renderer, const struct node *node) {
    struct run *run = renderer->run;
    struct value left = evaluate(renderer, node->left);
    switch (node->kind) {
    case NODE_ATTRIBUTE: return value_attribute(run, left, node->constant);
    case NODE_ITEM: return value_item(run, left, evaluate(renderer, node->right));
    case NODE_SLICE: return evaluate_slice(renderer, node, left);
    case NODE_NEGATIVE:
        if (!value_is_number(left)) value_fail(run, "negate", left);
        return value_operate(run, OP_MULTIPLY, value_int(-1), left);
    case NODE_NOT: return value_bool(!value_is_true(left));
    case NODE_AND: return value_is_true(left) ? evaluate(renderer, node->right) : left;
    case NODE_OR: return value_is_true(left) ? left : evaluate(renderer, node->right);
    default: return value_operate(run, node->operation, left, evaluate(renderer, node->right));
    }
}

static struct value evaluate_conditional(struct renderer *renderer, const struct node *node) {
    const struct node *chosen = value_is_true(evaluate(renderer, node->condition)) ? node->left : node->right;
    return chosen ? evaluate(renderer, chosen) : value_undefined(view_of("else"));
}

static struct value evaluate(struct renderer *renderer, const struct node *node) {
    struct value value;
    run_enter(renderer->run);
    renderer->run->line = node->line;
    switch (node->kind) {
    case NODE_CONSTANT: value = node->constant; break;
    case NODE_NAME: value = get_variable(renderer, node->symbol); break;
    case NODE_LIST:
    case NODE_TUPLE:
    case NODE_DICT: value = evaluate_collection(renderer, node); break;
    case NODE_CONDITIONAL: value = evaluate_conditional(renderer, node); break;
    case NODE_CALL:
    case NODE_BUILTIN: value = evaluate_call(renderer, node); break;
    case NODE_CAPTURE: value = capture(renderer, node->body); break;
    default: value = evaluate_operator(renderer, node);
    }
    run_leave(renderer->run);
    return value;
}

/* ---- Statements ---- */

static void assign(struct renderer *renderer, const struct node *target, struct value value) {
    struct run *run = renderer->run;
    if (target->kind == NODE_NAME) {
        set_variable(renderer, target->symbol, value);
    } else if (target->kind == NODE_ATTRIBUTE) {
        struct value owner = evaluate(renderer, target->left);
        if (owner.kind != VALUE_NAMESPACE) value_fail(run, "set an attribute of", owner);
        dict_set(run, owner.dict, target->constant, value);
    } else {
        struct list items = value_items(run, value);
        const struct node *name = target->items;
        size_t index = 0;
        run_enter(run);
        for (; name && index < items.size; name = name->next) assign(renderer, name, items.items[index++]);
        run_leave(run);
        if (name || index < items.size) RUN_WRONG(run, "there are not as many values to unpack as names");
    }
}

static bool is_wanted(struct renderer *renderer, const struct node *loop, struct value item) {
    struct scope outer = open_scope(renderer);
    assign(renderer, loop->left, item);
    bool wanted = value_is_true(evaluate(renderer, loop->condition));
    close_scope(renderer, outer);
    return wanted;
}

/* A loop's condition may read what its body sets, so an item is tested only when it is needed. Jinja runs
 * the `else` unless a turn came to the end of the body. */
static void execute_for(struct renderer *renderer, const struct node *node) {
    struct list all = value_items(renderer->run, evaluate(renderer, node->right));
    struct list wanted = node->condition ? (struct list){0} : all;
    size_t n_tested = wanted.size;
    enum flow flow = FLOW_ON;
    bool has_whole_turn = false;
    for (size_t index = 0; flow != FLOW_BREAK; index++) {
        for (; n_tested < all.size && (node->looks_ahead || index == wanted.size); n_tested++)
            if (is_wanted(renderer, node, all.items[n_tested]))
                list_append(renderer->run, &wanted, all.items[n_tested]);
        if (index == wanted.size) break;
        struct scope outer = open_scope(renderer);
        assign(renderer, node->left, wanted.items[index]);
        set_variable(renderer, renderer->template->loop_symbol,
                     (struct value){VALUE_LOOP, .loop = {wanted.items, wanted.size, index}});
        flow = execute(renderer, node->body);
        has_whole_turn |= flow == FLOW_ON;
        close_scope(renderer, outer);
    }
    if (!has_whole_turn) text_append(renderer->run, &renderer->out, capture(renderer, node->otherwise).text);
}

static enum flow execute_one(struct renderer *renderer, const struct node *node) {
    switch (node->kind) {
    case NODE_WRITE: {
        struct text text = value_to_text(renderer->run, evaluate(renderer, node->left));
        text_append(renderer->run, &renderer->out, text);
        return FLOW_ON;
    }
    case NODE_IF:
        return execute(renderer,
                       value_is_true(evaluate(renderer, node->condition)) ? node->body : node->otherwise);
    case NODE_FOR: execute_for(renderer, node); return FLOW_ON;
    case NODE_SET: assign(renderer, node->left, evaluate(renderer, node->right)); return FLOW_ON;
    case NODE_MACRO: assign(renderer, node->left, (struct value){VALUE_MACRO, .macro = node}); return FLOW_ON;
    default: return node->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

static enum flow execute(struct renderer *renderer, const struct node *statements) {
    enum flow flow = FLOW_ON;
    run_enter(renderer->run);
    for (const struct node *node = statements; node && flow == FLOW_ON; node = node->next) {
        run_step(renderer->run, 1);
        flow = execute_one(renderer, node);
    }
    run_leave(renderer->run);
    return flow;
}

static struct value first_value(struct run *run, struct value name, const struct dict *variables) {
    const struct value *given = dict_find(run, variables, name);
    if (given) return *given;
    const struct builtin *function = builtin_find(JINJA_FUNCTIONS, name.text.view);
    return function ? (struct value){VALUE_FUNCTION, .function = function} : value_undefined(name.text.view);
}

struct text jinja_render(struct run *run, const struct jinja_template *template,
                         const struct dict *variables) {
    struct list names = template->symbols.keys;
    struct renderer renderer = {.run = run, .template = template, .capacity = 32, .out = text_of("")};
    renderer.locals = run_alloc(run, renderer.capacity * sizeof *renderer.locals);
    renderer.globals = run_alloc(run, names.size * sizeof *renderer.globals);
    for (size_t i = 0; i < names.size; i++) renderer.globals[i] = first_value(run, names.items[i], variables);
    run_limit(run);
    execute(&renderer, template->statements);
    run->line = 0;
    return renderer.out;
}

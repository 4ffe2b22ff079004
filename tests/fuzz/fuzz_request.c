/* A route's name, a body, and the text that the model is to give. The routes and the exchange are the
 * server's own; the engine and the socket are stood in for here, which keeps the linker from taking theirs.
 * Whatever comes back must be JSON, or events of JSON, and all that was reserved must be given back. */
#include <event2/buffer.h>
#include <event2/thread.h>
#include <stdlib.h>

#include "fuzz.h"
#include "server/api/decisions/decider.h"
#include "server/api/routes.h"
#include "server/engine/runner.h"
#include "server/http/connections.h"

static const struct route ROUTES[] = {
    {"POST", "completions", .answer = route_completions},
    {"POST", "chat", .answer = route_chat_completions},
    {"POST", "messages", route_messages, .error_form = ERRORS_OF_ANTHROPIC},
    {"POST", "render", route_messages, .only_renders = true},
    {"POST", "count", route_count_tokens, .error_form = ERRORS_OF_ANTHROPIC},
    {"POST", "responses", .answer = route_responses},
    {"POST", "systemone", .answer = route_systemone},
    {"POST", "rerank", .answer = route_rerank},
    {"POST", "embeddings", .answer = route_embeddings},
    {"POST", "tokenize", .answer = route_tokenize},
    {"POST", "detokenize", .answer = route_detokenize}};

/* ---- The engine ---- */

struct runner {
    struct view script; /* a token for each byte, then a stop token */
};

enum { CONTEXT = 4096 };

static void recite(struct view script, struct task_list *list, struct task *task) {
    static int32_t ids[CONTEXT];
    static float logprobs[CONTEXT], last[CONTEXT];
    static idem_choice top[CONTEXT * IDEM_MAX_TOP];
    const idem_request *request = &task->request;
    size_t end = MIN(request->n_prompt + script.size + 1, task->max_length), n_top = (size_t)request->n_top;
    for (size_t at = request->prompt_logprobs ? 0 : request->n_prompt; at < end; at++) {
        size_t i = at - request->n_prompt;
        ids[at] = at < request->n_prompt ? request->prompt[at]
                  : i < script.size      ? (uint8_t)script.data[i]
                                         : 0;
        logprobs[at] = -1;
        for (size_t j = 0; j < n_top; j++) top[at * n_top + j] = (idem_choice){(int32_t)(j * 13), -2};
    }
    for (size_t i = 0; i < task->n_last; i++) last[i] = (float)(i * request->n_prompt % 7);
    bool stops = end > request->n_prompt + script.size;
    task_publish(list, task,
                 &(idem_result){.finish = stops ? IDEM_FINISH_STOP : IDEM_FINISH_LENGTH,
                                .n_prompt = request->n_prompt,
                                .n_tokens = end,
                                .n_read = end,
                                .ids = ids,
                                .logprobs = logprobs,
                                .top = top,
                                .last_logits = task->n_last ? last : NULL});
}

void runner_submit(struct runner *runner, struct task_list *list) {
    for (size_t i = 0; i < list->n_tasks; i++) recite(runner->script, list, &list->tasks[i]);
    sem_post(list->wake);
}

void runner_withdraw(struct task_list *list) { (void)list; }

void deployment_record(struct deployment *deployment, const struct log_entry *entry) {
    (void)deployment;
    REQUIRE(entry->status == HTTP_OK || (entry->status == HTTP_BADREQUEST && *entry->error));
}

/* ---- The socket ---- */

struct connection {
    struct connection_watcher watcher;
    struct buffer received;
    int status;
    bool has_events;
};

const char *connection_client(const struct connection *connection) {
    (void)connection;
    return "";
}

void connection_watch(struct connection *connection, struct connection_watcher watcher) {
    connection->watcher = watcher;
}

void connection_send(struct connection *connection, const struct reply_part *part) {
    connection->status = part->status;
    connection->has_events = strcmp(part->content_type, "text/event-stream") == 0;
    buffer_append(&connection->received, part->bytes, part->n_bytes);
    if (!part->is_last) connection->watcher.on_sent(connection->watcher.user);
}

void connection_drop(struct connection *connection) { REQUIRE(!connection); }

/* ---- The target ---- */

static void require_object(struct view text) {
    json_t *value = json_loadb(text.data, text.size, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, NULL);
    REQUIRE(json_is_object(value));
    json_decref(value);
}

static void require_events(struct view rest) {
    while (rest.size) {
        size_t end = view_find(rest, "\n");
        struct view line = view_slice(rest, 0, end);
        REQUIRE(end < rest.size);
        rest = view_slice(rest, end + 1, rest.size);
        if (view_find(line, "event: ") == 0 || view_equal(line, view_of("data: [DONE]"))) continue;
        REQUIRE(view_find(line, "data: ") == 0);
        require_object(view_slice(line, strlen("data: "), line.size));
    }
}

static struct runner engine;
static struct deployment shared = {
    .runner = &engine,
    .budgets = {[BUDGET_JOBS] = {"sequences", 16, .request_limit = 16},
                [BUDGET_BYTES] = {"bytes", 4 << 20, .request_limit = 4 << 20}}};
static struct event_base *base;

static void set_up(void) {
    idem_model *model;
    REQUIRE(idem_model_open_random("tiny-plain:f32", NULL, &model, NULL) == IDEM_OK);
    struct service *service;
    REQUIRE(service_open(model, &service, NULL) == IDEM_OK && evthread_use_pthreads() == 0);
    service->context = CONTEXT;
    gate_open(&shared.gate, service);
    base = event_base_new();
}

bool fuzz_one(struct view input) {
    if (!base) set_up();
    struct view name = fuzz_part(&input), body = fuzz_part(&input);
    const struct route *route = &ROUTES[name.size % COUNT_OF(ROUTES)];
    for (size_t i = 0; i < COUNT_OF(ROUTES); i++)
        if (view_equal(name, view_of(ROUTES[i].path))) route = &ROUTES[i];
    engine.script = input;

    struct connection connection = {0};
    struct evhttp_request *request = evhttp_request_new(NULL, NULL);
    int n_running = 0;
    REQUIRE(evbuffer_add(evhttp_request_get_input_buffer(request), body.data, body.size) == 0);
    REQUIRE(exchange_start(&shared, route, &ANONYMOUS_TENANT, base, &connection, request, &n_running, NULL) ==
            IDEM_OK);
    while (n_running) event_base_loop(base, EVLOOP_ONCE | EVLOOP_NO_EXIT_ON_EMPTY);
    evhttp_request_free(request);

    (connection.has_events ? require_events : require_object)(
        (struct view){connection.received.data, connection.received.size});
    REQUIRE(shared.budgets[BUDGET_JOBS].n_reserved == 0 && shared.budgets[BUDGET_BYTES].n_reserved == 0);
    REQUIRE(shared.gate.n_reservations == 0 && shared.gate.service->n_users == 1);
    buffer_free(&connection.received);
    return connection.status == HTTP_OK;
}

/* In these, ' stands for a double quote, and the last brace is left out. */
#define SCHEMA "{'properties':{'s':{'type':'string'},'n':{'type':'integer'}}}"
#define MESSAGES                                                                                             \
    "{'system':[{'type':'text','text':'x-anthropic-billing-header: 1'}],'thinking':{'type':'adaptive'},"     \
    "'context_management':{'edits':[{'type':'clear_thinking_20251015','keep':'all'}]},'stop_sequences':['b!" \
    "'],"                                                                                                    \
    "'tools':[{'name':'f','input_schema':" SCHEMA                                                            \
    "},{'name':'g','defer_loading':true}],'tool_choice':{'type':'auto'},"                                    \
    "'messages':[{'role':'user','content':'Q'},{'role':'assistant','content':[{'type':'thinking','thinking'" \
    ":'R'},"                                                                                                 \
    "{'type':'tool_use','id':'a','name':'f','input':{'n':1}}]},{'role':'user','content':[{'type':'tool_"     \
    "result',"                                                                                               \
    "'tool_use_id':'a','content':[{'type':'tool_reference','tool_name':'g'}]},{'type':'text','text':'T'}]}]"

static const char *const SEEDS[][2] = {
    {"completions",
     "{'prompt':['a',[1,2]],'echo':true,'logprobs':2,'n':2,'stop':['in'],'logit_bias':{'7':1}"},
    {"chat", "{'messages':[{'role':'user','content':'Q'}],'logprobs':true,'top_logprobs':1,'max_tokens':20"},
    {"chat",
     "{'tools':[{'type':'function','function':{'name':'f','parameters':" SCHEMA "}}],'tool_choice':'auto',"
     "'reasoning_effort':'low','messages':[{'role':'system','content':[{'type':'text','text':'S'}]},"
     "{'role':'user','content':'Q'},{'role':'assistant','reasoning_content':'R','tool_calls':[{'id':'a',"
     "'function':{'name':'f','arguments':'{}'}}]},{'role':'tool','tool_call_id':'a','content':'T'}]"},
    {"messages", MESSAGES},
    {"messages", "{'messages':[{'role':'user','content':'Q'},{'role':'assistant','content':'A'}]"},
    {"count", MESSAGES},
    {"render", MESSAGES},
    {"responses",
     "{'instructions':'S','reasoning':{'effort':'low'},'tools':[{'type':'custom','name':'f','format':"
     "{'definition':'G'}},{'type':'namespace','name':'n','tools':[{'type':'function','name':'g','parameters'"
     ":" SCHEMA "}]}],'input':[{'role':'user','content':'Q'},{'type':'reasoning','summary':[{'text':'R'}]},"
     "{'type':'function_call','call_id':'a','namespace':'n','name':'g','arguments':'{'},"
     "{'type':'custom_tool_call','name':'f','input':'I'},{'type':'function_call_output','call_id':'a','"
     "output':'T'}]"},
    {"responses",
     "{'input':'Q','tools':[{'type':'function','name':'f'}],'tool_choice':{'type':'function','name':'f'}"},
    {"systemone",
     "{'state':{'b':1.5},'questions':{'a':{'type':'choice','instructions':'I','criteria':{'x':null,'y':'Y'}},"
     "'b':{'type':'score','instructions':'I','criteria':[1,'2']},'c':{'type':'noul','instructions':'I'}}"},
    {"rerank", "{'query':'Q','documents':['a',{'text':'b'}],'top_n':1,'return_documents':true"},
    {"embeddings", "{'input':['a',[1,2]],'dimensions':3,'encoding_format':'base64'"},
    {"chat", "{'messages':[{'role':'user','content':'Q'}],'prompt_logprobs':0,'min_p':0.1,'min_tokens':2,"
             "'stop_token_ids':[7],'repeat_penalty':1.1,'n_predict':-1,'thinking_token_budget':3"},
    {"tokenize", "{'prompt':'é<think>'"},
    {"detokenize", "{'tokens':[195,259]"}};

void fuzz_seeds(void) {
    static const char SCRIPT[] = "r</think>é <tool_call><function=f><parameter=input>i</parameter></function>"
                                 "b<tool_call><function=n.g><parameter=n>1</parameter><parameter=s>s";
    for (size_t i = 0; i < 2 * COUNT_OF(SEEDS); i++) {
        struct buffer seed = {0};
        buffer_printf(&seed, "%s" FUZZ_SEPARATOR "%s,'stream':%s}" FUZZ_SEPARATOR "%s", SEEDS[i / 2][0],
                      SEEDS[i / 2][1], i % 2 ? "true" : "false", SCRIPT);
        for (char *quote; (quote = strchr(seed.data, '\''));) *quote = '"';
        fuzz_seed((struct view){seed.data, seed.size});
        buffer_free(&seed);
    }
}

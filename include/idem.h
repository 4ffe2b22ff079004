/* idem: an inference engine whose logits depend only on the tokens before them.
 *
 * A model is files and a tokenizer; an engine is a model loaded on a device; a job is one sequence in an
 * engine. Submit any number of jobs and call idem_engine_step until they are done: how they were packed
 * into passes cannot be told from their results.
 *
 * - The library never prints or exits. A call that can fail returns a status and, unless `err` is NULL,
 *   describes the cause there. On failure, output pointers are NULL.
 * - Zero is the default for every field of an options or request struct, and NULL for a whole options
 *   struct. Initialize them with {0} or designators: a minor version may add fields anywhere. Your source
 *   keeps compiling, and the library's soname changes, so an old binary never meets a new layout.
 * - The caller's floating-point environment changes no result, and is left as it was. Hooks run in the
 *   default one.
 * - Every _close function accepts NULL. Close jobs before their engine, and engines before their model. */
#ifndef IDEM_H
#define IDEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define IDEM_VERSION "0.2.0"
#define IDEM_MAX_TOP 64     /* most alternatives reported for one position */
#define IDEM_MAX_DEVICES 8  /* of one engine */
#define IDEM_MAX_LAST_IDS 8 /* most logits read at the end of a prompt */
#define IDEM_MAX_DRAFTS 7   /* most tokens guessed ahead of a reply in one pass */
#define IDEM_MAX_NAME 256   /* most bytes in the name of a tool or of its argument */
#define IDEM_MAX_IMAGES 512 /* of one prompt */
#define IDEM_MAX_IMAGE_BYTES (64 << 20)
#define IDEM_MAX_IMAGE_PIXELS (8192 * 8192)

typedef enum {
    IDEM_OK,
    IDEM_ERR_ARGUMENT,    /* a bad option, token id or message */
    IDEM_ERR_IO,          /* a file is missing or cannot be read or written */
    IDEM_ERR_FORMAT,      /* a file is damaged, or is not what its name says */
    IDEM_ERR_UNSUPPORTED, /* a sound model, type or mode that this build or device cannot run */
    IDEM_ERR_MEMORY,      /* too little host or device memory */
    IDEM_ERR_DEVICE,      /* no such device, or its driver failed */
    IDEM_ERR_CONTEXT,     /* a prompt is longer than the context */
    IDEM_ERR_NOT_FINITE,  /* the model produced a NaN or an infinity */
    IDEM_ERR_NETWORK,     /* a download failed */
    IDEM_ERR_CHECK        /* a self-test failed */
} idem_status;

typedef struct {
    idem_status status;
    char message[1024]; /* UTF-8; control characters and invalid bytes are written as \xNN */
} idem_error;

const char *idem_version(void);
void idem_free(void *memory); /* frees the strings and arrays that calls below hand over */

/* ---- Models: read-only once open, so threads and engines may share one ---- */

typedef struct idem_model idem_model;

typedef struct {
    /* Stretches the context by this factor with YaRN, replacing the file's own setting. */
    double yarn_factor;
    /* The directory of a PEFT LoRA adapter. It is merged into copies of the weights that it changes. The
     * copy of a quantized weight is F16. */
    const char *lora;
    const char *chat_template; /* the path of a Jinja file that replaces the model's own template */
    /* A GGUF model without a draft (MTP) layer takes that of an mtp-*.gguf file in its repository or beside
     * it. This names the file instead. */
    const char *mtp;
    bool no_mtp; /* look for no such file, and leave out the model's own layer */
    /* Likewise for the vision tower, and its mmproj file. */
    const char *mmproj;
    bool no_vision;
    int32_t max_image_tokens; /* a larger image is scaled down to this; default: the model's own limit */

    /* Called while a hub file downloads; n_total is 0 if unknown. */
    void (*on_download)(void *user, const char *file, uint64_t n_done, uint64_t n_total);
    /* Called with one line when a download waits for a rate limit, or a cached copy stands in for the hub. */
    void (*on_notice)(void *user, const char *message);
    void *user;
} idem_model_options;

/* Opens a GGUF file, a Hugging Face directory, or a hub name ("Qwen/Qwen3.5-0.8B", "owner/repo:Q8_0"),
 * which is fetched into the Hugging Face cache unless it is there. Weights are mapped, not read: if their
 * file is written to afterwards, calls that use them fail with IDEM_ERR_IO. While a model is open the library
 * handles SIGBUS, and passes faults that are not its own to the handler that was there before. */
idem_status idem_model_open(const char *name, const idem_model_options *options, idem_model **out,
                            idem_error *err);
/* Makes a model of seeded random weights with a byte tokenizer. `shape` is NAME[:TYPE], as "9b:bf16". */
idem_status idem_model_open_random(const char *shape, const idem_model_options *options, idem_model **out,
                                   idem_error *err);
void idem_model_close(idem_model *model);

typedef struct {
    /* Where it came from. */
    const char *name; /* as given when it was opened */
    const char *path; /* the file or directory that was read; NULL for random weights */
    bool random;

    /* Its shape. */
    const char *architecture; /* the model_type of its family, as "qwen3_5" or "llama" */
    int32_t n_layers, n_attention_layers, hidden_size, ffn_size, n_vocab;
    int32_t n_heads, n_kv_heads, head_size, n_gdn_key_heads, n_gdn_value_heads;
    int32_t n_experts, n_chosen_experts, expert_size; /* 0 if dense, else ffn_size is the shared one's */
    int32_t n_streams;                                /* of the residual: 1, or more with hyper-connections */
    int32_t attention_budget; /* tokens that sparse attention selects; 0 if attention is dense */
    int32_t n_ngram_layers;
    int32_t max_context; /* tokens, YaRN included */

    /* Its weights. N-gram tables stay in their files: they count in n_parameters, but not in weight_bytes
     * or types. */
    uint64_t n_parameters, weight_bytes, ngram_bytes;
    const char *types;       /* by share of bytes, as "Q8_0 99.9%, F32 0.1%" */
    const char *ngram_type;  /* NULL without a table */
    uint64_t mtp_bytes;      /* of the draft layer, which counts nowhere else; 0 without one */
    const char *mtp_problem; /* why the files' draft layer cannot be used, or NULL */
    uint64_t vision_bytes;   /* the same two for the vision tower */
    const char *vision_problem;
    int32_t max_image_tokens, image_pad_id; /* 0 without a tower */

    /* Text. The strings are as the files give them, and NULL where they do not. */
    bool has_tokenizer; /* without one, only token ids go in and out */
    const char *eos_token, *bos_token, *pad_token, *chat_template;
    const char
        *closing_token; /* that they put after a text, as embedding models do; idem_tokenize does not */

    /* The sampling that the model's files or its card recommend. */
    float temperature, top_p;
    int32_t top_k;
    float min_p, repetition_penalty, presence_penalty, frequency_penalty; /* 0, 1, 0 and 0 if unstated */
} idem_model_info;

const idem_model_info *idem_model_describe(const idem_model *model); /* lives as long as the model */

/* ---- Images: read-only once open, so jobs and threads may share one ---- */

typedef struct idem_image idem_image;

typedef struct {
    int32_t width, height;                 /* of the file, upright */
    int32_t resized_width, resized_height; /* as the model sees it */
    int32_t n_tokens;
} idem_image_info;

/* Decodes the bytes of a JPEG, PNG, WebP or GIF file, and resizes them for this model. */
idem_status idem_image_open(const idem_model *model, const void *file, size_t n_bytes, idem_image **out,
                            idem_error *err);
/* Reads only the header, and checks the limits. A PNG that states its orientation last has its sides swapped.
 */
idem_status idem_image_measure(const idem_model *model, const void *file, size_t n_bytes,
                               idem_image_info *info, idem_error *err);
const idem_image_info *idem_image_describe(const idem_image *image);
idem_image *idem_image_share(idem_image *image); /* returns it, to be closed once more */
void idem_image_close(idem_image *image);

/* An image in the text of a prompt. In its ids the pad stands once for each of the image's tokens. */
#define IDEM_IMAGE_PAD "<|image_pad|>"
#define IDEM_IMAGE_TAGS "<|vision_start|>" IDEM_IMAGE_PAD "<|vision_end|>"

/* For a prompt of your own: repeats the one pad that it has for each image. *ids came from this library, and
 * is replaced unless the call fails. */
idem_status idem_repeat_pads(const idem_model *model, idem_image *const *images, size_t n_images,
                             int32_t **ids, size_t *n_ids, idem_error *err);

/* ---- Text ---- */

/* Encodes UTF-8, adding no BOS or EOS. Tags such as <|im_start|> become their tokens. Free *ids. */
idem_status idem_tokenize(const idem_model *model, const char *text, size_t n_bytes, int32_t **ids,
                          size_t *n_ids, idem_error *err);

/* Which tags in a text become their tokens. The others are encoded as the characters that spell them. */
typedef enum {
    IDEM_TAGS_ALL,
    IDEM_TAGS_NO_CONTROL, /* those such as <think>, but no control token such as <|im_start|> */
    IDEM_TAGS_NONE
} idem_tags;

typedef struct {
    const char *text;
    size_t n_bytes;
    idem_tags tags;
} idem_text_piece;

/* As idem_tokenize of the pieces joined, for a prompt that holds somebody else's text. */
idem_status idem_tokenize_pieces(const idem_model *model, const idem_text_piece *pieces, size_t n_pieces,
                                 int32_t **ids, size_t *n_ids, idem_error *err);
/* A token's bytes, which may end inside a character; empty for an id that has no text. */
const char *idem_token_bytes(const idem_model *model, int32_t id, size_t *n_bytes);

/* Turns a stream of tokens into valid UTF-8, holding back a character until it is complete. */
typedef struct idem_decoder idem_decoder;
idem_status idem_decoder_open(const idem_model *model, idem_decoder **out, idem_error *err);
/* Returns the text that `id` completes, valid until the next call. Invalid bytes become U+FFFD. */
const char *idem_decoder_push(idem_decoder *decoder, int32_t id, size_t *n_bytes);
/* Ends the stream, returning U+FFFD if bytes were held back. The decoder can then be used again. */
const char *idem_decoder_flush(idem_decoder *decoder, size_t *n_bytes);
void idem_decoder_close(idem_decoder *decoder);

#define IDEM_REASONING_START "<think>"
#define IDEM_REASONING_END "</think>"

/* How a reply writes a call of a tool, between <tool_call> and </tool_call>. */
typedef enum {
    IDEM_CALLS_NONE, /* the template has no calls, or writes them in another way */
    IDEM_CALLS_JSON, /* {"name": ..., "arguments": ...}, as Qwen3 */
    IDEM_CALLS_XML   /* <function=NAME> and <parameter=KEY>, as Qwen3.5 and later */
} idem_call_dialect;

typedef struct {
    idem_call_dialect calls;
} idem_chat_info;

/* Fails, naming the cause, if the model has no chat template or one that cannot be run. */
idem_status idem_chat_describe(const idem_model *model, idem_chat_info *info, idem_error *err);

typedef struct {
    const char *role;      /* "system", "user", "assistant" or "tool" */
    const char *content;   /* NULL is empty */
    const char *reasoning; /* an assistant's reasoning; may be NULL */
} idem_message;

typedef enum { IDEM_DEFAULT, IDEM_ON, IDEM_OFF } idem_switch;

typedef struct {
    size_t message; /* the index of a user's or a tool's message */
    size_t offset;  /* of the byte of its content before which the image stands */
} idem_image_place;

typedef struct {
    /* The template's variables. One that it does not read changes nothing. */
    idem_switch thinking;          /* enable_thinking */
    idem_switch preserve_thinking; /* keep the reasoning of earlier turns */
    const char *reasoning_effort;  /* Qwen3.8: "low", "medium" or "xhigh" */
    bool no_generation_prompt;     /* end after the last message instead of opening a reply */
    const char *template_kwargs;   /* a JSON object of further ones; those above win where they are set */
    const char *const *names;      /* NULL, or for each message its author's name or NULL */

    /* The conversation's images in their order, and where each stands. The request needs them too. */
    idem_image *const *images;
    const idem_image_place *image_places;
    size_t n_images;

    /* The reply goes on with the last message: with its content, or with its reasoning if it has only that.
     */
    bool continue_final_message;
    bool late_system_messages; /* render them where they stand, though the template refuses or drops them */
    /* Take any history, as the server does. Late system messages are rendered, and so are calls, results and
     * answers that the template would drop or cut. If it wants a user's query first and has none, it gets an
     * empty one. An effort that it refuses becomes the nearest that it takes. */
    bool lenient;
} idem_chat_options;

typedef struct {
    size_t message;        /* the index of the assistant message that made the call */
    const char *name;      /* of the tool */
    const char *arguments; /* a JSON object; NULL and "" are empty ones */
} idem_tool_call;

typedef struct {
    /* In JSON, each as {"type": "function", "function": {"name": ..., "description": ..., "parameters":
     * SCHEMA}}, or just the inner object. */
    const char *const *definitions;
    size_t n_definitions;
    /* In the order of their messages. Their results are "tool" messages in the same order. */
    const idem_tool_call *calls;
    size_t n_calls;
    /* Unless NULL, the reply skips its reasoning and starts inside a call to this tool; "" is any tool. */
    const char *must_call;
} idem_tools;

/* Runs the model's chat template, and encodes what it writes. Text stays text: no control token comes from a
 * message, a definition or a variable, and no tag at all from a tool's result. `tools` may be NULL. Free
 * *ids. Unless NULL, *in_reasoning says whether the reply will start inside its reasoning. */
idem_status idem_chat_encode(const idem_model *model, const idem_message *messages, size_t n_messages,
                             const idem_tools *tools, const idem_chat_options *options, int32_t **ids,
                             size_t *n_ids, bool *in_reasoning, idem_error *err);
/* These give that prompt's text, for showing it. Free *text. idem_tokenize would make tokens of the tags in
 * its messages too. */
idem_status idem_chat_render(const idem_model *model, const idem_message *messages, size_t n_messages,
                             const idem_chat_options *options, char **text, bool *in_reasoning,
                             idem_error *err);
idem_status idem_chat_render_with_tools(const idem_model *model, const idem_message *messages,
                                        size_t n_messages, const idem_tools *tools,
                                        const idem_chat_options *options, char **text, bool *in_reasoning,
                                        idem_error *err);

/* Splits the text of a reply into parts as it comes. They never depend on how the text was cut. */
typedef struct idem_reply idem_reply;

typedef struct {
    const idem_tools *tools; /* as they were rendered; copied. Without definitions no call is looked for. */
    bool in_reasoning;       /* as rendering told */
    bool plain;              /* all of the text is the answer, as after a raw prompt */
} idem_reply_options;

typedef enum { IDEM_PART_REASONING, IDEM_PART_ANSWER, IDEM_PART_CALL } idem_part_kind;

typedef struct {
    idem_part_kind kind;
    const char *name; /* of a call's tool, which need not be one that was defined; otherwise "" */
    const char *text; /* so far, with a NUL after it; for a call, its arguments as a JSON object */
    size_t n_bytes;
    bool complete;        /* it stays false for reasoning or a call that is cut off */
    size_t n_whole_bytes; /* of a call: this much of the text and a "}" are the arguments that are complete */
} idem_part;

idem_status idem_reply_open(const idem_model *model, const idem_reply_options *options, idem_reply **out,
                            idem_error *err);
/* Takes more UTF-8, as from an idem_decoder. What may be the start of a tag is held back. */
idem_status idem_reply_push(idem_reply *reply, const char *text, size_t n_bytes, idem_error *err);
/* Gives up what is held back. Unless a limit has `cut_off` the reply, the model ended its turn, and a call
 * that lacks only closing tags is complete. */
idem_status idem_reply_finish(idem_reply *reply, bool cut_off, idem_error *err);
/* The same for a caller that does not know: only a reply that ends in </tool_call> was not cut off. */
idem_status idem_reply_end(idem_reply *reply, idem_error *err);
/* NULL past the last part. Only the last part changes, and its text only grows. Valid until the next push or
 * the end. */
const idem_part *idem_reply_part(const idem_reply *reply, size_t index);
void idem_reply_close(idem_reply *reply);

/* ---- Engines: one thread at a time may use an engine and its jobs ---- */

typedef struct idem_engine idem_engine;

typedef enum {
    IDEM_MATH_AUTO,
    IDEM_MATH_F32,
    IDEM_MATH_F16,
    IDEM_MATH_BF16,
    IDEM_MATH_INT8,
    IDEM_MATH_FP8
} idem_math;
typedef enum { IDEM_KERNELS_AUTO, IDEM_KERNELS_PORTABLE } idem_kernels;
typedef enum { IDEM_KV_AUTO, IDEM_KV_INT8 } idem_kv; /* auto: f32 on the CPU, and 16 bits on a GPU */
/* Where drafts come from: tokens that are guessed ahead, and kept only if they are the ones that are drawn.
 * Lookup repeats the job's own text. Auto takes either source, as deep as the load and the acceptance pay. */
typedef enum { IDEM_DRAFT_AUTO, IDEM_DRAFT_OFF, IDEM_DRAFT_LOOKUP, IDEM_DRAFT_MTP } idem_draft;

typedef struct {
    /* These choose the bits, and so the fingerprint. */
    const char *device; /* "auto", "cpu", "cuda[:N]" or "hip[:N]"; or a list, as "cuda:0,cuda:1" */
    idem_kernels kernels;
    idem_math math;
    idem_kv kv;
    /* Layers on each device, then zeros; by default they follow the free memory. It chooses the bits only
     * if the devices are of different kinds. */
    int32_t split[IDEM_MAX_DEVICES];

    /* The rest change speed and memory only. First, how much runs at once. */
    int32_t context;       /* tokens of KV, shared by the running jobs; default: the model's, or what fits */
    int32_t chunk;         /* most rows in one pass */
    int32_t max_sequences; /* jobs that run at once; the others wait */
    int32_t n_threads;
    idem_draft draft;
    int32_t draft_depth; /* most drafts of a job in one pass; default: IDEM_MAX_DRAFTS, and 3 with
                            IDEM_DRAFT_MTP */
    /* Whether the vision tower is loaded; by default, unless it alone would send weights or KV to the host,
     * or cut the context short.
     */
    idem_switch vision;

    /* Budgets on each GPU, in bytes. */
    uint64_t gpu_memory; /* in all, the driver's share included; default: what is free */
    uint64_t kv_memory;  /* for KV pages; the other pages are in host memory */

    /* The prefix cache. Its bytes default to shares of what is free, and 1 takes nothing. */
    uint64_t cache_memory;      /* on the device, besides what the running jobs leave unused */
    uint64_t cache_host_memory; /* in host memory, for what a GPU has no room for */
    bool no_cache;              /* never reuse the work of another job */

    /* A folder in which long prefixes outlive the engine, and which engines and processes may share. With it,
     * opening and reloading hash the weights, and closing waits until what is due has been written. */
    const char *cache_dir;
    uint64_t cache_dir_size; /* most bytes that it may take; default: 16 GiB */
    /* Called with one line, from a step or from closing, the first time that the folder cannot be written. */
    void (*on_notice)(void *user, const char *message);
    void *user;
} idem_engine_options;

/* One device's part of a plan. */
typedef struct {
    char device[128], kernels[32];
    uint64_t total_bytes, available_bytes, streamed_bytes;
} idem_share;

/* Sizes are sums over the devices. */
typedef struct {
    /* The options, with every default resolved. */
    char device[128]; /* "cuda:0 (NVIDIA H100 80GB HBM3)", or the list of several */
    char kernels[32]; /* "hopper", "portable", "avx2" */
    char math[8];
    char kv[8]; /* the type of keys and values */
    int32_t context, chunk, max_sequences, n_threads;
    char draft[16]; /* "off", "lookup", "mtp", or with auto "lookup+mtp" if the draft layer is loaded */
    int32_t draft_depth;
    bool vision; /* the tower is loaded */

    /* Device memory. */
    uint64_t available_bytes;
    uint64_t driver_bytes; /* of a GPU's budget or free memory, left to its driver; not in available_bytes */
    uint64_t weight_bytes, kv_bytes, state_bytes, scratch_bytes;
    uint64_t cache_bytes; /* the prefix cache's own */

    /* Host memory that stands in for a GPU's. */
    uint64_t kv_host_bytes;    /* pinned KV pages, besides kv_bytes */
    uint64_t cache_host_bytes; /* the prefix cache's */

    /* Offloaded weights, which a GPU has no room for. weight_bytes counts their buffers and the cached
     * experts. */
    uint64_t streamed_bytes;        /* in pinned host memory */
    int32_t streamed_layers;        /* whose dense matrices are offloaded */
    int32_t streamed_expert_layers; /* whose experts are offloaded */
    int32_t cached_experts;         /* on the device, for each layer whose experts are offloaded */

    /* Several devices. */
    int32_t n_devices;
    int32_t piece_rows;              /* of a pass, that one device takes at a time */
    int32_t split[IDEM_MAX_DEVICES]; /* as in the options */
    idem_share shares[IDEM_MAX_DEVICES];

    /* Warnings. */
    const char *notice; /* static text that whoever uses this device should be shown, or NULL */
    /* Float weights that IDEM_MATH_F16 clamps on a card without bf16. Known once an engine has loaded them.
     */
    uint64_t n_clamped_weights;
} idem_plan;

/* Resolves the options and plans the memory, as idem_engine_open would, without loading anything. */
idem_status idem_engine_plan(const idem_model *model, const idem_engine_options *options, idem_plan *plan,
                             idem_error *err);
/* Loads the weights and takes all the device memory that the engine will use. */
idem_status idem_engine_open(const idem_model *model, const idem_engine_options *options, idem_engine **out,
                             idem_error *err);
/* Puts another model, or new weights of the same one, in the engine's place, with the same options. No job
 * may be waiting, running or paused. The memory is planned again, and what the prefix cache has in
 * memory is dropped.
 * Afterwards the old model may be closed. On failure the engine has the old model and plan, unless they
 * cannot be loaded again either: idem_engine_step then gives that error, until a reload succeeds. */
idem_status idem_engine_reload(idem_engine *engine, const idem_model *model, idem_error *err);
void idem_engine_close(idem_engine *engine);
const idem_plan *idem_engine_describe(const idem_engine *engine);

#define IDEM_FINGERPRINT_SIZE 160
/* Names where results are equal: weights; tokenizer, chat template, vision tower and default sampling;
 * numerics version, device kind, kernel set, math mode and KV type. It hashes all the weights, which takes
 * about as long as reading them, and keeps the digest of a large n-gram table in the user's cache directory.
 * With devices of different kinds it also names the split, which follows the free memory unless the options
 * give it: give them the plan's. */
idem_status idem_fingerprint(const idem_model *model, const idem_engine_options *options,
                             char fingerprint[IDEM_FINGERPRINT_SIZE], idem_error *err);

typedef struct {
    char id[16]; /* as idem_engine_options.device takes it */
    char name[96];
    uint64_t total_bytes, free_bytes;
    char problem[256]; /* why it cannot be used; empty if it can */
} idem_device;

/* Lists up to `capacity` devices, the CPU first, and returns how many it listed. */
size_t idem_devices(idem_device *devices, size_t capacity);

/* ---- Jobs ---- */

typedef struct idem_job idem_job;

typedef struct {
    int32_t id;
    float bias;
} idem_bias;

typedef enum {
    IDEM_MASK_NONE,     /* any token may be drawn */
    IDEM_MASK_BITS,     /* only those whose bit is set */
    IDEM_MASK_TOKEN,    /* `token` is taken */
    IDEM_MASK_NOT_READY /* ask again in a later step: the job waits, others go on, and no result changes */
} idem_mask_kind;

/* What on_mask fills in. It is valid during that call only. */
typedef struct {
    idem_mask_kind kind; /* NONE on entry */
    uint32_t *bits;      /* [n_words], undefined on entry; a token is bit id % 32 of word id / 32 */
    size_t n_words;
    int32_t token;
} idem_mask;

typedef struct {
    /* What to read, and where to stop. */
    const int32_t *prompt; /* copied; at least one token */
    size_t n_prompt;
    int32_t max_tokens; /* tokens to generate, clamped to the context; 0 only reads the prompt */
    int32_t min_tokens; /* no stop token is drawn among this many, unless a mask allows nothing else */
    bool ignore_eos;    /* go on after the model's own stop tokens */
    const int32_t *stop_token_ids; /* copied; these end the reply too, even with ignore_eos */
    size_t n_stop_token_ids;
    const char *cache_salt;    /* copied; jobs share cached work only if their salts are equal; NULL is "" */
    idem_image *const *images; /* shared; in order, they take the places of all the prompt's pads */
    size_t n_images;

    /* Sampling, in the order in which it is applied. It changes which token is drawn, never a logprob. */
    const idem_bias *logit_bias; /* copied; added to logits; -100 to 100 */
    size_t n_logit_bias;
    /* Divides a positive logit, and multiplies a negative one, of each token that is in the prompt or has
     * been generated; 0.01 to 100, and 0 is 1. */
    float repetition_penalty;
    float presence_penalty;  /* taken once from the logit of a token that has been generated; -2 to 2 */
    float frequency_penalty; /* taken for each time that the token has been generated; -2 to 2 */
    /* Called during idem_engine_step, while the device works, to say which tokens may follow `generated`. It
     * must not call the engine. A failure, or a mask that allows nothing, fails this job alone. */
    idem_status (*on_mask)(void *mask_user, const int32_t *generated, size_t n_generated, idem_mask *mask,
                           idem_error *err);
    /* Optional. Called for all the jobs of a step before any of them is asked for its mask, so that masks can
     * be computed side by side on other threads. It may be called more than once for a token. */
    void (*on_mask_due)(void *mask_user, const int32_t *generated, size_t n_generated);
    void *mask_user;
    float temperature; /* 0 takes the best token */
    int32_t top_k;     /* 0 keeps all */
    float top_p;       /* 0 and 1 keep all */
    float min_p;       /* drops tokens that are less likely than this share of the best; 0 to 1 */
    uint32_t choice;   /* another value draws another reply from the same seed */
    uint64_t seed;

    /* A reply to check; copied. These tokens are taken in place of those that would be generated, up to a
     * stop token or max_tokens, and read with the prompt. The result has their logprobs, and what would have
     * been drawn in the place of each. The step waits for a mask that is not ready, and none is asked for
     * after a token that its mask forbids. */
    const int32_t *replay;
    size_t n_replay;

    /* What to report besides the generated tokens and their logprobs; see idem_result. */
    bool prompt_logprobs; /* score the prompt's own tokens too */
    bool last_hidden;     /* the hidden row of the prompt's last token */
    int32_t n_top;        /* this many best tokens wherever a logprob is reported */
    const int32_t
        *last_ids; /* copied; at most IDEM_MAX_LAST_IDS ids, whose logits after the prompt are kept */
    size_t n_last_ids;
    /* Called during idem_engine_step with the n_vocab logits that predict the token at `position`, wherever
     * a logprob is reported, in rising order of position. It must not call the engine. */
    void (*on_logits)(void *user, size_t position, const float *logits);
    /* Optional: a drafter of your own, in place of the engine's, unless drafts are off. Called during
     * idem_engine_step to guess up to max_drafts tokens that follow `generated`; it returns how many. It must
     * not call the engine, and changes no result. */
    size_t (*on_draft)(void *user, const int32_t *generated, size_t n_generated, int32_t *drafts,
                       size_t max_drafts);
    void *user;
} idem_request;

typedef enum {
    IDEM_FINISH_NONE,   /* waiting or running */
    IDEM_FINISH_LENGTH, /* max_tokens or the context was reached */
    IDEM_FINISH_STOP,   /* the last token is a stop token */
    IDEM_FINISH_ERROR
} idem_finish;

typedef struct {
    int32_t id;
    float logprob;
} idem_choice;

/* Logprobs are over the whole output head, at temperature 1. */
typedef struct {
    /* Progress. */
    idem_finish finish;
    idem_error error; /* with IDEM_FINISH_ERROR */
    size_t n_prompt;
    size_t n_tokens;    /* the prompt and what has been generated so far */
    size_t n_read;      /* tokens that have been through the model */
    size_t n_cached;    /* prompt tokens whose work was reused */
    size_t n_saturated; /* tokens read or reused at which an activation was clamped to f16's range */
    size_t n_drafted, n_accepted; /* drafts that were verified, and those that were right */

    /* For each token. */
    const int32_t *ids;     /* [n_tokens] */
    const float *logprobs;  /* [n_tokens]; NaN where none is reported, as at position 0 */
    const idem_choice *top; /* [n_tokens][n_top], best first, ties to the lower id; set where logprobs are */
    const int32_t *drawn;   /* [n_tokens - n_prompt], once a replay is done; otherwise NULL */

    /* At the prompt's last token. Each is NULL unless it was asked for and that token has been read. */
    const float *last_hidden; /* [hidden_size], after the final norm */
    const float *last_logits; /* [n_last_ids]: the logits of last_ids for the token after the prompt */
} idem_result;

/* Queues a job. Nothing runs until idem_engine_step. */
idem_status idem_job_open(idem_engine *engine, const idem_request *request, idem_job **out, idem_error *err);
/* The job's progress. The pointers in it are valid until the next step, or until the job is closed. */
const idem_result *idem_job_result(const idem_job *job);
/* Steps the engine until this job is done, and returns the job's own status. */
idem_status idem_job_wait(idem_job *job, idem_error *err);
void idem_job_close(idem_job *job); /* cancels a job that is not done */

/* Jobs start in the order of a queue. These let a caller share the engine in another way, and change no
 * result. A paused job gives up its sequence and its memory, leaves its work in the prefix cache, and does
 * not keep the engine busy. A pass that is already queued on the device may give it one more token. A job
 * that is resumed, as idem_job_wait also does, joins the back of the queue. */
void idem_job_pause(idem_job *job);
void idem_job_resume(idem_job *job);
/* Is it waiting for a sequence or for memory? Not if it is paused, or waits for another job to read its
 * prefix. */
bool idem_job_is_queued(const idem_job *job);

/* Runs one pass over rows of the running jobs, which may give a job several tokens. A job that fails reports
 * it in its own result and harms no other. An error here means that the device failed or a model file
 * changed: every job has then failed too. A GPU may go on to the next pass before this returns. The next step
 * delivers that pass, and a job that is opened meanwhile starts after it. */
idem_status idem_engine_step(idem_engine *engine, idem_error *err);
bool idem_engine_busy(const idem_engine *engine); /* is any job neither done nor paused? */

typedef struct {
    /* Work since the engine was opened. */
    uint64_t n_passes;
    uint64_t n_read;                /* tokens that went through the model, generated ones included */
    uint64_t n_generated;           /* tokens */
    uint64_t n_preemptions;         /* times that a running job had to give way */
    uint64_t n_drafted, n_accepted; /* as in idem_result. A draft that was wrong is not in n_read. */
    uint64_t n_encoded_images;      /* that went through the vision tower */

    /* The prefix cache since then. */
    uint64_t n_reused;      /* prompt tokens that came from the cache */
    uint64_t n_evictions;   /* pages and snapshots dropped to make room */
    uint64_t n_spills;      /* pages and snapshots moved to host memory */
    uint64_t n_fetched;     /* tokens that came from cache_dir */
    uint64_t n_saved_bytes; /* written to it */
    uint64_t n_bad_entries; /* its files that were damaged or gone when they were read */

    /* Offloaded weights since then. A use is one expert of an offloaded layer in one pass, however many rows
     * chose it, and a hit is a use that found it cached on the device. */
    uint64_t n_expert_uses, n_expert_hits;
    uint64_t n_streamed_bytes; /* of weights, from the host to the device */

    /* Now. */
    int32_t n_waiting, n_running;
    int32_t n_pages, n_pages_used;         /* of 64 tokens on the device; used by jobs or by the cache */
    int32_t n_snapshots, n_snapshots_used; /* the same for recurrent states */
    uint64_t host_bytes;                   /* spilled pages and snapshots */
    int32_t n_unsaved; /* prefixes on their way to cache_dir. Steps move them, even with no job. */
} idem_statistics;

idem_statistics idem_engine_statistics(const idem_engine *engine);

/* ---- Structured output, and a budget for reasoning ---- */

/* Compiles the grammars of one model, and keeps the latest. Threads may share one. */
typedef struct idem_grammar_compiler idem_grammar_compiler;
/* The rules for a reply. Read-only once open, so jobs and threads may share one. */
typedef struct idem_grammar idem_grammar;
/* Keeps one job within a grammar, computing its masks on a thread of its own. */
typedef struct idem_matcher idem_matcher;

typedef enum {
    IDEM_FORMAT_TEXT,   /* any answer */
    IDEM_FORMAT_JSON,   /* `text` is a JSON Schema, or NULL for any object */
    IDEM_FORMAT_REGEX,  /* it is a regular expression that the whole answer matches */
    IDEM_FORMAT_CHOICE, /* it is a JSON list of strings, one of which is the answer */
    IDEM_FORMAT_GBNF    /* it is a grammar as llama.cpp takes them */
} idem_format;

/* What it points to must live until the grammar is closed. */
typedef struct {
    idem_format
        format; /* of the answer, which follows the reasoning; with tools, calls may stand in its place */
    const char *text;
    idem_reply_options reply; /* with which the reply is read */
    /* For each of reply.tools' definitions, whether its calls must satisfy its schema; NULL is none. A call
     * that must be made follows its schema too, if that can be enforced. */
    const bool *strict;
    bool single_call; /* the reply ends after its first call, if the grammar has rules */
    bool limits_reasoning;
    int32_t max_reasoning_tokens; /* after which the reasoning is ended for the model */
} idem_grammar_options;

idem_status idem_grammar_compiler_open(const idem_model *model, idem_grammar_compiler **out, idem_error *err);
void idem_grammar_compiler_close(idem_grammar_compiler *compiler); /* after its grammars */

/* Refuses, by name, a keyword that cannot be enforced. In a build without XGrammar, a format or a strict tool
 * is IDEM_ERR_UNSUPPORTED. */
idem_status idem_grammar_open(idem_grammar_compiler *compiler, const idem_grammar_options *options,
                              idem_grammar **out, idem_error *err);
bool idem_grammar_has_rules(const idem_grammar *grammar); /* for what follows the reasoning */
void idem_grammar_close(idem_grammar *grammar);           /* after its matchers */

/* Sets the mask hooks of a request that is otherwise complete. If the job finishes with IDEM_FINISH_STOP, its
 * answer and its strict calls are valid. What no grammar can promise, such as `uniqueItems` for strings, is
 * checked, and fails the job with IDEM_ERR_CHECK. With ignore_eos, the reply ends only where the rules allow
 * nothing more. */
idem_status idem_matcher_open(const idem_grammar *grammar, idem_request *request, idem_matcher **out,
                              idem_error *err);
void idem_matcher_close(idem_matcher *matcher); /* after its job */

/* ---- Profiling and self-test ---- */

typedef struct {
    const char *name;
    double seconds;
    uint64_t n_calls;
} idem_stage;

/* Starts timing each stage of the passes that follow, from zero, or stops. Timing slows a GPU a little. */
void idem_engine_profile(idem_engine *engine, bool on);
/* The stages timed so far, in the order first seen; valid until the next step. */
const idem_stage *idem_engine_stages(const idem_engine *engine, size_t *n_stages);

typedef enum { IDEM_CHECK_PASSED, IDEM_CHECK_FAILED, IDEM_CHECK_SKIPPED } idem_outcome;
typedef enum { IDEM_CHECK_AUTO, IDEM_CHECK_SMALL, IDEM_CHECK_FULL } idem_check_size;

typedef struct {
    idem_check_size size; /* auto: full on a real GPU, small elsewhere */
    const char *only;     /* a comma-separated list: run just the checks whose name contains one of these */

    void (*on_result)(void *user, const char *name, idem_outcome outcome, const char *detail);
    /* If set, the main kernels are timed too, and this gets a summary at the end: some lines for people. */
    void (*on_report)(void *user, const char *text);
    void *user;
} idem_check_options;

/* Tests each operation of a device against its reference, then the promise on `model`, or on a small random
 * one if that is NULL. Returns IDEM_ERR_CHECK if any check failed. */
idem_status idem_check(const idem_model *model, const idem_engine_options *options,
                       const idem_check_options *check, idem_error *err);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif

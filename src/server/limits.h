/* Every limit of the server. docs/guide/server.md states them to users. */
#ifndef IDEM_SERVER_LIMITS_H
#define IDEM_SERVER_LIMITS_H

#include <stddef.h>

enum {
    MAX_CONNECTIONS = 1024,
    MAX_API_KEYS = 256,
    MAX_HEADER_BYTES = 64 << 10,
    MAX_BODY_BYTES = 32 << 20,
    MAX_UPLOAD_BYTES = 256 << 20, /* of all the requests that are still arriving */
    MAX_UNSENT_BYTES = 256 << 10, /* of one reply; past it, the writing waits for the client to read */
    MAX_NESTING = 64,
    MAX_JSON_VALUES = 8 << 20, /* keys included; an object or array counts as four more */
    MAX_JOBS = 4096,           /* of one request */
    MAX_ALL_JOBS = 65536,      /* waiting or running; a request of up to MAX_CHOICES passes all the same */
    MAX_CHOICES = 128,
    MAX_STOPS = 64,
    MAX_STOP_BYTES = 256,
    MAX_SALT_BYTES = 1024,
    MAX_BIASES = 4096,
    MAX_TOOLS = 4096,
    MAX_SHELVED_BYTES = 512 << 20, /* of decoded images, kept for later requests */
    MAX_FORMAT_BYTES = 1 << 20,    /* of a schema for the answer */
    KEEP_ALIVE_SECONDS = 2,
    FAILED_DRAIN_SECONDS = 5 /* after the engine has failed, for clients to read what they are owed */
};

/* What the requests in progress may reserve together, by the estimates below. */
#define MAX_RESERVED_BYTES ((size_t)4 << 30)
#define ALLOWANCE_BYTES ((size_t)1 << 20) /* that each request gets all the same */

enum {
    COST_OF_BODY_BYTE = 4, /* as received, parsed, joined and rendered */
    COST_OF_JSON_VALUE = 64,
    COST_OF_TOKENIZED_BYTE = 32,
    COST_OF_DECODED_PIXEL = 12, /* while its image is decoded */
    COST_OF_JOB = 4096,
    COST_OF_MATCHER = 256 << 10, /* its thread, its masks and its parser */
    COST_OF_TOKEN = 32,          /* its id, logprob and text, in the engine and in the server */
    COST_OF_TOP_TOKEN = 16
};

#endif

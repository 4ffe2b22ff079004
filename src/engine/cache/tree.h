/* The radix tree of token sequences: those whose work is cached, and those that jobs have yet to read.
 *
 * A node is a run of tokens inside one KV page, so a long sequence is a chain. When a node is split it keeps
 * the later tokens, so a pointer to a node always stands for the position where that node ends. */
#ifndef IDEM_ENGINE_CACHE_TREE_H
#define IDEM_ENGINE_CACHE_TREE_H

#include "engine/cache/block_pool.h"

/* The logprobs of a node's first `count` tokens. Each has 1 + n_top entries: its own, then the best. */
struct scores {
    int count, n_top;
    idem_choice *entries;
};

struct node {
    struct node *parent;         /* NULL for a root, which has no tokens */
    void *children;              /* a tsearch tree, by first token */
    char *salt;                  /* of a root */
    int start, end;              /* positions */
    int64_t tokens[PAGE_TOKENS]; /* as a job's keys */

    /* Either may be NULL. The KV block is valid from its page's start to `end`, and the state at `end`. */
    struct block *blocks[N_BLOCK_KINDS];
    LIST_ENTRY(node) links[N_BLOCK_KINDS];
    struct scores scores;
    uint64_t saturated;   /* a bit for each position of the page */
    uint64_t author;      /* the job that first gave it a KV block */
    double saved_seconds; /* when the prefix that ends here was last sent to the disk, or 0 */

    int n_holds;      /* jobs whose path ends here, and saves */
    int n_wanted;     /* waiting jobs that would resume at `end` */
    idem_job *reader; /* a running job that is yet to read it */
};

struct tree {
    void *roots; /* a tsearch tree, by salt */
};

/* Finds or makes the root for a salt. NULL if memory ran out. */
struct node *tree_root(struct tree *tree, const char *salt);
/* The child that starts with keys[node->end], or NULL. */
struct node *tree_child(const struct node *node, const int64_t *keys);
/* Follows keys from a node on their path, adding and splitting nodes until one ends at `end`, and returns it,
 * or NULL if memory ran out. Unless NULL, *n_known is how many of the keys were in the tree. */
struct node *tree_reach(struct tree *tree, struct node *node, const int64_t *keys, int end, int *n_known);
/* Removes the node, and then its ancestors, for as long as they have no KV block, child or hold. Returns the
 * first that stays, if any does. */
struct node *tree_prune(struct tree *tree, struct node *node);

/* Sets one of a node's blocks, to NULL or to one that is not free. */
void node_tie(struct node *node, enum block_kind kind, struct block *block);

#endif

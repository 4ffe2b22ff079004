#include "engine/cache/tree.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

static int compare_salts(const void *a, const void *b) {
    return strcmp(((const struct node *)a)->salt, ((const struct node *)b)->salt);
}

static int compare_first_tokens(const void *a, const void *b) {
    int64_t x = ((const struct node *)a)->tokens[0], y = ((const struct node *)b)->tokens[0];
    return (x > y) - (x < y);
}

static void free_node(struct node *node) {
    if (!node) return;
    free(node->scores.entries);
    free(node->salt);
    free(node);
}

struct node *tree_root(struct tree *tree, const char *salt) {
    struct node *const *found = tfind(&(struct node){.salt = (char *)salt}, &tree->roots, compare_salts);
    if (found) return *found;
    struct node *root = calloc(1, sizeof *root);
    if (root) root->salt = strdup(salt);
    if (root && root->salt && tsearch(root, &tree->roots, compare_salts)) return root;
    free_node(root);
    return NULL;
}

static struct node **find_child(const struct node *node, int64_t token) {
    struct node key; /* not zeroed: only tokens[0] is read, and this runs for every page of a prompt */
    key.tokens[0] = token;
    return tfind(&key, &node->children, compare_first_tokens);
}

struct node *tree_child(const struct node *node, const int64_t *keys) {
    struct node **found = find_child(node, keys[node->end]);
    return found ? *found : NULL;
}

void node_tie(struct node *node, enum block_kind kind, struct block *block) {
    struct block *old = node->blocks[kind];
    if (old == block) return;
    if (old) {
        LIST_REMOVE(node, links[kind]);
        block_lost_node(old);
    }
    node->blocks[kind] = block;
    if (block) LIST_INSERT_HEAD(&block->nodes, node, links[kind]);
}

static struct node *add_child(struct node *parent, const int64_t *keys, int end) {
    struct node *node = calloc(1, sizeof *node);
    if (!node) return NULL;
    node->parent = parent;
    node->start = parent->end;
    node->end = MIN(end, ROUND_UP(node->start + 1, PAGE_TOKENS));
    memcpy(node->tokens, keys + node->start, (size_t)(node->end - node->start) * sizeof *keys);
    if (tsearch(node, &parent->children, compare_first_tokens)) return node;
    free_node(node);
    return NULL;
}

/* If memory runs out, the later node loses its logprobs, which is no error. */
static void split_scores(struct scores *upper, struct scores *lower, int n_upper) {
    size_t width = 1 + (size_t)lower->n_top;
    int n_left = MAX(lower->count - n_upper, 0);
    size_t n_bytes = (size_t)n_left * width * sizeof *lower->entries;
    *upper = (struct scores){MIN(lower->count, n_upper), lower->n_top, lower->entries};
    lower->entries = n_left ? malloc(n_bytes) : NULL;
    lower->count = lower->entries ? n_left : 0;
    if (lower->entries) memcpy(lower->entries, upper->entries + (size_t)n_upper * width, n_bytes);
}

/* Gives the node a new parent with its tokens before `position`, and returns that parent. */
static struct node *split(struct node *node, int position) {
    struct node *upper = malloc(sizeof *upper);
    if (!upper) return NULL;
    *upper = (struct node){.parent = node->parent,
                           .start = node->start,
                           .end = position,
                           .saturated = node->saturated,
                           .author = node->author,
                           .reader = node->reader};
    if (!tsearch(node, &upper->children, compare_first_tokens)) {
        free_node(upper);
        return NULL;
    }
    int n_upper = position - node->start;
    memcpy(upper->tokens, node->tokens, (size_t)n_upper * sizeof *node->tokens);
    *find_child(node->parent, node->tokens[0]) = upper;
    memmove(node->tokens, node->tokens + n_upper, (size_t)(node->end - position) * sizeof *node->tokens);
    node->parent = upper;
    node->start = position;
    split_scores(&upper->scores, &node->scores, n_upper);
    node_tie(upper, KV_BLOCK, node->blocks[KV_BLOCK]);
    return upper;
}

/* The position at which a node and the keys first differ, or one of them ends. */
static int common_end(const struct node *node, const int64_t *keys, int end) {
    int position = node->start;
    end = MIN(end, node->end);
    if (memcmp(node->tokens, keys + position, (size_t)(end - position) * sizeof *keys) == 0) return end;
    while (node->tokens[position - node->start] == keys[position]) position++;
    return position;
}

struct node *tree_reach(struct tree *tree, struct node *node, const int64_t *keys, int end, int *n_known) {
    if (n_known) *n_known = node->end;
    while (node->end < end) {
        struct node *next = tree_child(node, keys);
        if (next) {
            int common = common_end(next, keys, end);
            if (n_known) *n_known = common;
            if (common < next->end) next = split(next, common);
        } else {
            next = add_child(node, keys, end);
        }
        if (!next) {
            tree_prune(tree, node);
            return NULL;
        }
        node = next;
    }
    return node;
}

struct node *tree_prune(struct tree *tree, struct node *node) {
    while (node && !node->blocks[KV_BLOCK] && !node->children && !node->n_holds) {
        struct node *parent = node->parent;
        if (parent)
            tdelete(node, &parent->children, compare_first_tokens);
        else
            tdelete(node, &tree->roots, compare_salts);
        node_tie(node, STATE_BLOCK, NULL);
        free_node(node);
        node = parent;
    }
    return node;
}

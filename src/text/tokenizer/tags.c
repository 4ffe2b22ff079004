#include "text/tokenizer/tags.h"

struct tag_node {
    uint32_t child, sibling;
    int32_t id; /* of the tag that ends here, or -1 */
    char byte;
};

static struct tag_node *node_at(const struct tag_set *tags, uint32_t link) {
    return (struct tag_node *)tags->nodes.data + (link - 1);
}

static uint32_t find_child(const struct tag_set *tags, uint32_t parent, char byte) {
    if (!parent) return tags->roots[(uint8_t)byte];
    uint32_t link = node_at(tags, parent)->child;
    while (link && node_at(tags, link)->byte != byte) link = node_at(tags, link)->sibling;
    return link;
}

static uint32_t add_child(struct tag_set *tags, uint32_t parent, char byte) {
    struct tag_node node = {.sibling = parent ? node_at(tags, parent)->child : 0, .id = -1, .byte = byte};
    buffer_append(&tags->nodes, &node, sizeof node);
    if (tags->nodes.failed) return 0;
    uint32_t *link = parent ? &node_at(tags, parent)->child : &tags->roots[(uint8_t)byte];
    *link = (uint32_t)(tags->nodes.size / sizeof node);
    return *link;
}

void tag_set_add(struct tag_set *tags, struct view text, int32_t id) {
    uint32_t link = 0;
    for (size_t i = 0; i < text.size; i++) {
        uint32_t child = find_child(tags, link, text.data[i]);
        link = child ? child : add_child(tags, link, text.data[i]);
        if (!link) return;
    }
    node_at(tags, link)->id = id;
}

struct tag_match tag_set_find(const struct tag_set *tags, struct view text) {
    struct tag_match match = {text.size, text.size, -1};
    for (size_t start = 0; start < text.size && match.id < 0; start++) {
        uint32_t link = 0;
        for (size_t at = start; at < text.size; at++) {
            link = find_child(tags, link, text.data[at]);
            if (!link) break;
            int32_t id = node_at(tags, link)->id;
            if (id >= 0) match = (struct tag_match){start, at + 1, id};
        }
    }
    return match;
}

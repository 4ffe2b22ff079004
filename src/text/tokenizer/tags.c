#include "text/tokenizer/tags.h"

struct tag_node {
    uint32_t child, sibling;
    int32_t id; /* of the tag that ends here, or -1 */
    bool is_control;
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

void tag_set_add(struct tag_set *tags, struct view text, int32_t id, bool is_control) {
    uint32_t link = 0;
    for (size_t i = 0; i < text.size; i++) {
        uint32_t child = find_child(tags, link, text.data[i]);
        link = child ? child : add_child(tags, link, text.data[i]);
        if (!link) return;
    }
    node_at(tags, link)->id = id;
    node_at(tags, link)->is_control = is_control;
}

struct tag_match tag_set_find(const struct tag_set *tags, struct marked_text text) {
    size_t size = text.bytes.size;
    struct tag_match match = {size, size, -1};
    for (size_t start = 0; start < size && match.id < 0; start++) {
        uint32_t link = 0;
        uint8_t strictest = IDEM_TAGS_ALL;
        for (size_t at = start; at < size; at++) {
            link = find_child(tags, link, text.bytes.data[at]);
            if (text.marks) strictest = MAX(strictest, text.marks[at]);
            if (!link || strictest == IDEM_TAGS_NONE) break;
            const struct tag_node *node = node_at(tags, link);
            if (node->id >= 0 && (strictest == IDEM_TAGS_ALL || !node->is_control))
                match = (struct tag_match){start, at + 1, node->id};
        }
    }
    return match;
}

#include "engine/cache/logprobs.h"

#include <stdlib.h>
#include <string.h>

void logprobs_keep(struct node *node, const idem_job *job) {
    struct scores *scores = &node->scores;
    int count = MIN(node->end, job->next_read) - node->start, n_top = job->request.n_top;
    if (!job->request.prompt_logprobs || count <= 0 || (count <= scores->count && n_top <= scores->n_top))
        return;
    size_t width = 1 + (size_t)n_top;
    idem_choice *entries = malloc((size_t)count * width * sizeof *entries);
    if (!entries) return;
    for (size_t i = 0; i < (size_t)count; i++) {
        size_t position = (size_t)node->start + i;
        entries[i * width] = (idem_choice){job->ids[position], job->logprobs[position]};
        if (n_top)
            memcpy(&entries[i * width + 1], &job->top[position * (size_t)n_top],
                   (size_t)n_top * sizeof *entries);
    }
    free(scores->entries);
    *scores = (struct scores){count, n_top, entries};
}

void logprobs_reuse(const struct node *node, idem_job *job) {
    const struct scores *scores = &node->scores;
    size_t n_top = (size_t)job->request.n_top, width = 1 + (size_t)scores->n_top;
    if (!logprobs_are_reusable(job) || job->next_read < node->start || n_top >= width) return;
    int end = MIN(node->start + scores->count, (int)job->result.n_prompt);
    for (; job->next_read < end; job->next_read++) {
        const idem_choice *entry = &scores->entries[(size_t)(job->next_read - node->start) * width];
        job->logprobs[job->next_read] = entry->logprob;
        if (n_top) memcpy(&job->top[(size_t)job->next_read * n_top], entry + 1, n_top * sizeof *entry);
    }
}

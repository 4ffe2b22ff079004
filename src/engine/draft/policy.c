/* With `auto`, a pass takes the depths that promise the most tokens for its cost. The costs are a model, not
 * timings, so a run's drafts can be repeated. Acceptance fades toward a hopeful guess while nothing is
 * drafted, so a draft layer that has been failing is tried again now and then. */
#include "engine/draft/policy.h"

#include <math.h>

static const float FIRST_GUESS = 0.7f, GUESS_WEIGHT = 2;   /* in drafts */
static const float JOB_FADE = 0.96f, ENGINE_FADE = 0.995f; /* in each pass */

enum { MAX_AUTO_MTP_JOBS = 32 }; /* with more, even a try would cost much */

static float estimate(struct acceptance acceptance, float guess) {
    return (acceptance.n_right + GUESS_WEIGHT * guess) / (acceptance.n_tried + GUESS_WEIGHT);
}

static float mtp_chance(const struct draft_policy *policy, const idem_job *job) {
    return estimate(job->drafts.mtp, estimate(policy->mtp, FIRST_GUESS));
}

static bool may_draft(const idem_job *job) {
    const idem_result *result = &job->result;
    return result->n_tokens > result->n_prompt && result->n_tokens + 1 < job->max_length &&
           !job->drafts.rests && (job_unread(job) <= 1 || job->drafts.rereads);
}

static bool uses_mtp(const struct draft_policy *policy, const idem_job *job) {
    if (policy->rules.mode != IDEM_DRAFT_AUTO) return policy->rules.mode == IDEM_DRAFT_MTP;
    return policy->rules.max_mtp_jobs && mtp_chance(policy, job) > lookup_chance(&job->drafts.lookup, 0);
}

static double pass_cost(const struct pass_costs *costs, int n_jobs, int n_rows) {
    return costs->fixed + costs->experts * (1 - pow(1 - costs->expert_share, n_rows)) + costs->row * n_rows +
           costs->sequence * n_jobs;
}

/* What the jobs of one source would gain. */
struct prospect {
    int n_jobs;
    double n_tokens[IDEM_MAX_DRAFTS + 1]; /* by depth */
};

static void add_prospect(struct prospect *prospect, const struct draft_policy *policy, const idem_job *job,
                         bool is_mtp) {
    double chance = 1, n_tokens = 0;
    for (int depth = 1; depth <= IDEM_MAX_DRAFTS; depth++) {
        chance *= is_mtp ? mtp_chance(policy, job) : lookup_chance(&job->drafts.lookup, depth - 1);
        n_tokens += chance;
        prospect->n_tokens[depth] += n_tokens;
    }
    prospect->n_jobs++;
}

static struct depths best_depths(const struct draft_rules *rules, int n_jobs, const struct prospect *lookup,
                                 const struct prospect *mtp) {
    const struct pass_costs *costs = &rules->costs;
    struct depths best = {0}, most = {lookup->n_jobs ? rules->depth : 0, mtp->n_jobs ? rules->depth : 0};
    if (n_jobs > MAX_AUTO_MTP_JOBS) most.mtp = 0;
    double best_rate = n_jobs / pass_cost(costs, n_jobs, n_jobs);
    for (struct depths d = {0}; d.lookup <= most.lookup; d.lookup++) {
        for (d.mtp = !d.lookup; d.mtp <= most.mtp; d.mtp++) {
            double cost = pass_cost(costs, n_jobs, n_jobs + d.lookup * lookup->n_jobs + d.mtp * mtp->n_jobs) +
                          costs->round + d.mtp * (costs->draft_step + costs->draft_row * mtp->n_jobs);
            double rate = (n_jobs + lookup->n_tokens[d.lookup] + mtp->n_tokens[d.mtp]) / cost;
            if (rate <= best_rate) continue;
            best_rate = rate;
            best = d;
        }
    }
    return best;
}

struct depths policy_depths(const struct draft_policy *policy, idem_job *const *jobs, int n_jobs) {
    const struct draft_rules *rules = &policy->rules;
    if (rules->mode == IDEM_DRAFT_OFF) return (struct depths){0};
    if (rules->mode == IDEM_DRAFT_MTP) return (struct depths){.mtp = rules->depth};
    struct prospect lookup = {0}, mtp = {0};
    for (int i = 0; i < n_jobs; i++) {
        idem_job *job = jobs[i];
        if (!may_draft(job) || job->request.on_draft) continue;
        lookup_follow(&job->drafts.lookup, job->ids, (int)job->result.n_tokens);
        if (uses_mtp(policy, job))
            add_prospect(&mtp, policy, job, true);
        else if (job->drafts.lookup.length)
            add_prospect(&lookup, policy, job, false);
    }
    if (rules->mode == IDEM_DRAFT_LOOKUP) return (struct depths){.lookup = lookup.n_jobs ? rules->depth : 0};
    return lookup.n_jobs || mtp.n_jobs ? best_depths(rules, n_jobs, &lookup, &mtp) : (struct depths){0};
}

bool policy_wants_drafts(const struct draft_policy *policy, idem_job *const *jobs, int n_jobs) {
    for (int i = 0; i < n_jobs && policy->rules.mode != IDEM_DRAFT_OFF; i++)
        if (jobs[i]->request.on_draft) return true;
    struct depths depths = policy_depths(policy, jobs, n_jobs);
    return depths.lookup || depths.mtp;
}

/* Its drafts count up to the first that is no token. */
static int ask_hook(const struct draft_policy *policy, idem_job *job, int max_drafts) {
    const idem_result *result = &job->result;
    int32_t *drafts = job->ids + result->n_tokens;
    size_t n_given = job->request.on_draft(job->request.user, job->ids + result->n_prompt,
                                           result->n_tokens - result->n_prompt, drafts, (size_t)max_drafts);
    int count = 0;
    while (count < max_drafts && (size_t)count < n_given && drafts[count] >= 0 &&
           drafts[count] < policy->rules.n_vocab)
        count++;
    return count;
}

int policy_draft(const struct draft_policy *policy, struct depths depths, idem_job *job, int max_drafts) {
    struct drafts *drafts = &job->drafts;
    drafts->are_from_mtp = false;
    if (policy->rules.mode == IDEM_DRAFT_OFF || max_drafts < 1 || !may_draft(job)) return 0;
    max_drafts =
        (int)MIN((size_t)MIN(max_drafts, policy->rules.depth), job->max_length - job->result.n_tokens - 1);
    if (job->request.on_draft) return ask_hook(policy, job, max_drafts);
    drafts->are_from_mtp = uses_mtp(policy, job);
    if (drafts->are_from_mtp) return MIN(max_drafts, depths.mtp);
    int count = MIN(max_drafts, depths.lookup);
    if (policy->rules.mode == IDEM_DRAFT_LOOKUP || !drafts->lookup.length)
        count = MIN(count, drafts->lookup.length);
    lookup_draft(&drafts->lookup, job->ids, count);
    return count;
}

static void add(struct acceptance *acceptance, int n_right, int n_tried) {
    acceptance->n_right += (float)n_right;
    acceptance->n_tried += (float)n_tried;
}

static void fade(struct acceptance *acceptance, float factor) {
    acceptance->n_right *= factor;
    acceptance->n_tried *= factor;
}

/* The drafts after a wrong one say nothing. */
void policy_learn(struct draft_policy *policy, idem_job *job) {
    fade(&job->drafts.mtp, JOB_FADE);
    if (!job->drafts.are_from_mtp) return;
    int n_accepted = job->drafts.n_accepted, n_tried = MIN(n_accepted + 1, job->drafts.count);
    add(&job->drafts.mtp, n_accepted, n_tried);
    add(&policy->mtp, n_accepted, n_tried);
}

void policy_end_pass(struct draft_policy *policy) { fade(&policy->mtp, ENGINE_FADE); }

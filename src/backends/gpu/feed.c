#include "backends/gpu/feed.h"

#include "base/numbers.h"

#include <assert.h>
#include <string.h>

size_t gpu_slot_table_size(const struct gpu_plan *plan) {
    return ROUND_UP(sizeof(uint64_t) * plan->most_experts, 256);
}

size_t gpu_slot_table(const struct gpu_plan *plan, int set) {
    return plan->layout.slots + gpu_slot_table_size(plan) * set;
}

static size_t slot_size(const struct gpu_plan *plan, int set) {
    return backend_expert_offset(plan->backend, &plan->program->expert_sets[set],
                                 EXPERT_PART_COUNT);
}

enum status gpu_stage_resident_experts(const struct gpu_plan *plan, int set, struct error *error) {
    return gpu_device_addresses(plan, plan->bindings.expert_slots[set],
                                plan->program->expert_sets[set].count, slot_size(plan, set),
                                "experts", gpu_host_slots(plan), error);
}

static void read_route(struct gpu_feed *feed, const struct gpu_plan *plan, int set, int rows,
                       int used) {
    assert((size_t)rows * used <= plan->most_choices);
    int experts = plan->program->expert_sets[set].count;
    memset(feed->choices, 0, sizeof *feed->choices * experts);
    // A row of a route is `used` ids, as floats, and then their weights.
    const float *route = (const float *)(plan->host + plan->layout.host_route);
    for (int row = 0; row < rows; row++, route += 2 * used) {
        for (int k = 0; k < used; k++) {
            assert(route[k] >= 0 && route[k] < (float)experts);
            feed->choices[(int)route[k]]++;
        }
    }
    feed->set = set;
    feed->left = feed->count = 0;
    for (int expert = 0; expert < experts; expert++)
        if (feed->choices[expert])
            feed->experts[feed->left++] = expert;
}

void gpu_feed_request(struct gpu_feed *feed, const struct gpu_plan *plan, int set, int rows,
                      int used, bool in_order) {
    read_route(feed, plan, set, rows, used);
    const struct expert_feed *source = plan->bindings.feed;
    source->request(source->context, set, feed->experts, feed->left, in_order);
}

enum status gpu_feed_next(struct gpu_feed *feed, const struct gpu_plan *plan, struct error *error) {
    assert(feed->left > 0);
    const struct expert_feed *source = plan->bindings.feed;
    TRY(source->next(source->context, feed->experts, feed->slots, &feed->count, error));
    assert(feed->count > 0 && feed->count <= feed->left);
    feed->left -= feed->count;
    size_t size = slot_size(plan, feed->set);
    for (int i = 0; i < feed->count; i++) {
        uint64_t *entry = &gpu_host_slots(plan)[feed->experts[i]];
        if (plan->traits->pinned_address)
            *entry = plan->traits->pinned_address(plan->backend, feed->slots[i]);
        else
            TRY(gpu_device_addresses(plan, &feed->slots[i], 1, size, "experts", entry, error));
    }
    return STATUS_OK;
}

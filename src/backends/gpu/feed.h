// Telling kernels where the experts are.
//
// Each expert set has a table on the device, with the address of each expert's slot. Resident
// experts fill it once. With a feed (`struct expert_feed`), the host reads each route back,
// requests the experts that it chose, and fills in their entries wave by wave. The back end copies
// the route and the table, and orders those copies with its kernels.
#ifndef QUERN_BACKENDS_GPU_FEED_H
#define QUERN_BACKENDS_GPU_FEED_H

#include "backends/gpu/plan.h"

// The bytes of a table, a multiple of 256, and the offset of a set's table on the device.
size_t gpu_slot_table_size(const struct gpu_plan *plan);
size_t gpu_slot_table(const struct gpu_plan *plan, int set);

static inline uint64_t *gpu_host_slots(const struct gpu_plan *plan) {
    return (uint64_t *)(plan->host + plan->layout.host_slots);
}

// Without a feed: writes a set's whole table at `host_slots`.
enum status gpu_stage_resident_experts(const struct gpu_plan *plan, int set, struct error *error);

// The request under way.
struct gpu_feed {
    int set;
    int32_t choices[EXPERT_LIMIT]; // by expert: how many rows chose it
    int left;                      // experts that no wave has delivered yet

    // The latest wave.
    int count;
    int32_t experts[EXPERT_LIMIT];
    void *slots[EXPERT_LIMIT];
};

// Requests the experts of the route at `host_route`, in which each of `rows` rows chose `used`.
// `in_order` is as in struct expert_feed.
void gpu_feed_request(struct gpu_feed *feed, const struct gpu_plan *plan, int set, int rows,
                      int used, bool in_order);

// Takes the next wave while any experts are left, and writes their entries at `host_slots`. It
// leaves the other entries alone, since the device may not have read those of earlier waves yet.
enum status gpu_feed_next(struct gpu_feed *feed, const struct gpu_plan *plan, struct error *error);

#endif

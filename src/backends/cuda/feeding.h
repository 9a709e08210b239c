// Steps whose experts come from a feed, unless miss_handler.h serves them. The host waits for each
// route, and then launches the experts wave by wave, each after its copies on the upload stream. It
// waits for no copy or kernel after that, so it runs ahead of the GPU until the next route.
#ifndef QUERN_BACKENDS_CUDA_FEEDING_H
#define QUERN_BACKENDS_CUDA_FEEDING_H

#include "backends/cuda/record.h"
#include "backends/gpu/feed.h"

struct feeding {
    struct gpu_feed feed;
    struct error failure; // the feed's, if its status is not STATUS_OK
    cudaEvent_t routed;   // the route has reached the host
    cudaEvent_t copied;   // the latest wave's experts have reached the device
    cudaEvent_t ended[2]; // the kernels of the last two waves have ended
    int waves;            // so far in this request
    int32_t *groups;      // where the next wave's list goes: the GPU may not have read earlier ones
};

// Close it whether or not this succeeds.
enum status feeding_open(struct feeding **feeding, struct error *error);
void feeding_close(struct feeding *feeding);

// The host memory for the lists of groups of all waves of a request.
size_t feeding_groups_size(const struct gpu_plan *plan);

// The rows of an expert product that belong to some adjacent experts.
struct wave {
    int first_row, rows;
};

// Copies a route to the host, once the kernel that makes it has been launched.
void feeding_send_route(struct recorder *recorder, const struct op *route);
// Waits for that route, and asks the feed for its experts.
void feeding_request(struct recorder *recorder, const struct op *op);
// Advances `wave`, which starts as zeros, and makes later launches wait for its copies. With
// `groups`, each expert has whole groups of rows, which are listed there as in struct product_job;
// with NULL, each has one row. Returns false after the last wave, or a failure.
bool feeding_next(struct recorder *recorder, const struct op *op, int32_t *groups, int group_rows,
                  struct wave *wave);

#endif

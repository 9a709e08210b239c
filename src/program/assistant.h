// How a drafter that has no cache of its own is joined to its target. Its program lists the
// target's caches, and each row of its input VALUE_DRAFT_INPUT ends with a state.
#ifndef QUERN_PROGRAM_ASSISTANT_H
#define QUERN_PROGRAM_ASSISTANT_H

#include "program/program.h"

#define VALUE_DRAFT_INPUT "draft_input"

struct assistant {
    int target_state; // exported value of the target: the state of a draft's first step
    int next_state;   // exported value of the drafter: the state of the following step
    // An MTP head stores the keys and values of each draft token, in a cache that the target writes
    // over as it verifies them. Otherwise every draft token attends from the target's last
    // position.
    bool stores;

    // With `centroids_used` the program picks centroids, not tokens. Each centroid offers a run of
    // `ordering`, and only those rows of `table` are multiplied by the exported value `query`.
    int centroids_used;
    int query;
    struct tensor table;
    const int32_t *ordering; // [table.rows]
};

#endif

// The back ends that this build has, by name.
#ifndef QUERN_ENGINE_DEVICES_H
#define QUERN_ENGINE_DEVICES_H

#include "program/backend.h"

enum { DEVICE_CHOICE_LIMIT = 4, CARD_LIMIT = 16 };

// A back end, and which of its GPUs.
struct card {
    backend_opener *open;
    int number;
};

// One way to run a model: the CPU, a GPU, or several GPUs that share its layers.
struct device_choice {
    struct card cards[CARD_LIMIT];
    int count;
    bool may_add; // further GPUs of the same kind, if the model needs them and none has a number
    bool present; // the system shows such a GPU, so a failure to open it is worth a warning
};

// The choices to try for a name, in order. For "auto" or NULL, those are each kind of GPU and then
// the CPU. Any other name is one choice, such as "cpu", "cuda", "vulkan:1" or "cuda:0,cuda:1".
// Tests may pass a `mock`, which replaces the GPUs of "auto" and the devices of any other name,
// NULL included.
enum status device_choose(const char *name, backend_opener *mock,
                          struct device_choice choices[DEVICE_CHOICE_LIMIT], int *count,
                          struct error *error);

enum status device_open_unchecked(struct card card, struct pool *pool, struct backend **backend,
                                  struct error *error);
// The same, but a GPU must pass its check. One that does not gives STATUS_NUMERIC (check_admit).
enum status device_open_card(struct card card, struct pool *pool, struct backend **backend,
                             struct error *error);
// Opens the first card of the first choice.
enum status device_open(const char *name, const struct backend_options *options,
                        struct backend **backend, struct error *error);

#endif

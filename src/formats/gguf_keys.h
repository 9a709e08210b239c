// The metadata of a GGUF file that is being written.
#ifndef QUERN_FORMATS_GGUF_KEYS_H
#define QUERN_FORMATS_GGUF_KEYS_H

#include "formats/gguf.h"

// A zeroed struct has no keys. Check `bytes` once, after adding all.
struct gguf_keys {
    struct buffer bytes;
    uint64_t count;
    const char *architecture; // is put before each key that starts with a dot
};

void gguf_put_integer(struct gguf_keys *keys, const char *key, int value); // as 32 bits, unsigned
void gguf_put_signed(struct gguf_keys *keys, const char *key, int32_t value);
void gguf_put_float(struct gguf_keys *keys, const char *key, double value);
void gguf_put_flag(struct gguf_keys *keys, const char *key, bool value);
void gguf_put_text(struct gguf_keys *keys, const char *key, const char *text);
// A list of `count` numbers, each of which `type` holds: GGUF_BOOL, GGUF_I32 or GGUF_U64.
void gguf_put_list(struct gguf_keys *keys, const char *key, enum gguf_type type,
                   const int64_t *numbers, int count);
// Starts an array, whose elements the caller then appends to `bytes`.
void gguf_put_array(struct gguf_keys *keys, const char *key, enum gguf_type type, uint64_t count);
void gguf_append_string(struct buffer *bytes, const char *data, size_t length);

#endif

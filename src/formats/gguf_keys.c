#include "formats/gguf_keys.h"

#include <string.h>

void gguf_append_string(struct buffer *bytes, const char *data, size_t length) {
    buffer_append(bytes, &(uint64_t){length}, sizeof(uint64_t));
    buffer_append(bytes, data, length);
}

static void put_key(struct gguf_keys *keys, const char *key, uint32_t type) {
    const char *prefix = *key == '.' ? keys->architecture : "";
    buffer_append(&keys->bytes, &(uint64_t){strlen(prefix) + strlen(key)}, sizeof(uint64_t));
    buffer_format(&keys->bytes, "%s%s", prefix, key);
    buffer_append(&keys->bytes, &type, sizeof type);
    keys->count++;
}

void gguf_put_integer(struct gguf_keys *keys, const char *key, int value) {
    put_key(keys, key, GGUF_U32);
    buffer_append(&keys->bytes, &(uint32_t){(uint32_t)value}, sizeof(uint32_t));
}

void gguf_put_signed(struct gguf_keys *keys, const char *key, int32_t value) {
    put_key(keys, key, GGUF_I32);
    buffer_append(&keys->bytes, &value, sizeof value);
}

void gguf_put_float(struct gguf_keys *keys, const char *key, double value) {
    put_key(keys, key, GGUF_F32);
    buffer_append(&keys->bytes, &(float){(float)value}, sizeof(float));
}

void gguf_put_flag(struct gguf_keys *keys, const char *key, bool value) {
    put_key(keys, key, GGUF_BOOL);
    buffer_append(&keys->bytes, &(uint8_t){value}, 1);
}

void gguf_put_text(struct gguf_keys *keys, const char *key, const char *text) {
    put_key(keys, key, GGUF_STRING);
    gguf_append_string(&keys->bytes, text, strlen(text));
}

void gguf_put_array(struct gguf_keys *keys, const char *key, enum gguf_type type, uint64_t count) {
    put_key(keys, key, GGUF_ARRAY);
    buffer_append(&keys->bytes, &(uint32_t){type}, sizeof(uint32_t));
    buffer_append(&keys->bytes, &count, sizeof count);
}

void gguf_put_list(struct gguf_keys *keys, const char *key, enum gguf_type type,
                   const int64_t *numbers, int count) {
    gguf_put_array(keys, key, type, (uint64_t)count);
    for (int i = 0; i < count; i++) // little-endian, so a narrower number is the first bytes
        buffer_append(&keys->bytes, &numbers[i], type == GGUF_U64 ? 8 : type == GGUF_I32 ? 4 : 1);
}

// A library that stands in for Metal and the Objective-C runtime on x86-64 Linux, so that the real
// host code can run the real kernels without a Mac. It stops the program at any breach of a rule
// that Apple documents. docs/internals/metal.md lists the rules.
//
// - runtime.c has objects, their reference counts and pools, and sends messages.
// - device.c has the GPU, its buffers and its pipelines, and commands.c the command buffers.
// - kernel.c compiles Metal source with Clang against include/, and runs threadgroups; simd.c lets
//   their threads wait for each other.
#ifndef QUERN_TESTS_BACKENDS_METAL_RUNTIME_H
#define QUERN_TESTS_BACKENDS_METAL_RUNTIME_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

#define RULE(holds, ...) ((holds) ? (void)0 : breach(__VA_ARGS__))
_Noreturn void breach(const char *format, ...) __attribute__((format(printf, 1, 2)));

// x86-64 returns this in the registers of both an integer and a double, so it serves any method.
struct reply {
    uintptr_t word;
    double real;
};
#define WORD(value) ((struct reply){.word = (uintptr_t)(value)})

// `self` is an object, or for a method whose selector begins with '+', its class.
#define METHOD(name) static struct reply name(void *self, va_list arguments)
#define ARGUMENT(type) va_arg(arguments, type)

struct method {
    const char *selector;
    struct reply (*call)(void *self, va_list arguments);
};

// Every object begins with this.
struct object {
    const struct class *class; // NULL in a class itself
    int references;
};

struct class {
    struct object base;
    const char *name;
    size_t size;
    const struct method *methods; // up to an empty one
    void (*finish)(void *self);   // or NULL
};

extern const struct class string_class, pool_class, process_class;
extern const struct class options_class, pipeline_descriptor_class, residency_descriptor_class;

// Zeroed, with one reference.
void *object_new(const struct class *class);
void *object_retain(void *object);
void object_release(void *object);
void *object_autorelease(void *object);
// Returns the object, which must be a live one of this class.
void *object_expect(void *object, const struct class *class);

// Autoreleased.
void *string_new(const char *text);
void *error_new(long code, const char *description);
const char *string_text(void *string);
// The caller owns it.
void *array_of(void *item);

// Whether QUERN_TEST_METAL_FAULT asks for this, which a real system might do.
bool has_fault(const char *name);

#endif

// src/models turns a model's files into a program. It is the only folder that knows model families.
//
//   families/   one file for each family (a folder if it has towers), which fills in family.h
//   registry    the list of families; finds the one that config.json or a GGUF file names
//   checkpoint  opens the files through src/formats, and finds tensors by transformers' names
//   config/     reads the config: the keys that decoders share, RoPE scaling, sampling defaults
//   names       the tensor names that families share, and the tensors that may go unused
//   network     a program under construction, with the checkpoint's tensors at hand
//   blocks      attention (GQA), gated MLPs (SwiGLU), experts and norms, for the forward passes
//   adapters    adds LoRA adapters to the products of any forward pass
//   convert     plans what `quern quantize` writes, for MLX and GGUF; stacks gathers the experts
//   encoder     what BERT and its kin share; heads holds the layers that follow pooling
//
// checkpoint_open picks the family and reads the config. model_build then runs the family's forward
// pass once, which appends ops to the program. Matrices stay in their files until the engine loads.
#ifndef QUERN_MODELS_MODELS_H
#define QUERN_MODELS_MODELS_H

#include "formats/export.h"
#include "models/adapters.h"
#include "models/checkpoint.h"
#include "models/config/task.h"
#include "program/assistant.h"
#include "program/tower.h"

// `bits` is 0, or the width to which float matrices are quantised while loading. The checkpoint
// outlives the program. Free the program whether or not this succeeds.
enum status model_build(const struct checkpoint *checkpoint, int bits, struct program *program,
                        struct error *error);

// The same with LoRA adapters, which may be none.
enum status model_build_adapted(const struct checkpoint *checkpoint, struct adapters *adapters,
                                int bits, struct program *program, struct error *error);

// The same for a checkpoint whose config has a `target_width`. Makes `target` export its last
// state.
enum status model_build_assistant(const struct checkpoint *checkpoint, int bits,
                                  const struct model_config *target_config, struct program *target,
                                  struct program *program, struct assistant *assistant,
                                  struct error *error);

// The same for a model that embeds or reranks.
enum status model_build_embedder(const struct checkpoint *checkpoint, const struct task *task,
                                 int bits, struct program *program, struct embedding *embedding,
                                 struct error *error);

// The same for the MTP head of a checkpoint that uses one, and from which `target` was built. The
// head borrows the matrices that the target has too.
enum status model_build_mtp(const struct checkpoint *checkpoint, int bits, struct program *target,
                            struct program *program, struct assistant *assistant,
                            struct error *error);

// The same for a tower, whose matrices keep the file's encodings. Fails with the reason when the
// checkpoint has none for this medium. Safe from any thread.
enum status model_build_tower(const struct checkpoint *checkpoint, enum medium medium,
                              struct program *program, struct tower *tower, struct error *error);

// Each fills a plan that has been started with the tensors and settings of a float checkpoint, as
// mlx-lm or llama.cpp expects them. GGUF's tokenizer is left to the caller.
enum status model_plan_mlx(const struct checkpoint *checkpoint, struct export_plan *plan,
                           struct error *error);
enum status model_plan_gguf(const struct checkpoint *checkpoint, struct export_plan *plan,
                            struct error *error);

// Whether the family of a GGUF file has towers; false for an architecture that no family has.
enum status model_gguf_has_towers(const char *path, bool *has_towers, struct error *error);

// The marker of the first family whose placeholder a vocabulary has; if none, the first of all.
// A tokenizer opens without its model, so this is all that it can go by.
struct medium_marker model_marker(enum medium medium,
                                  bool (*has_token)(const void *vocabulary, const char *text),
                                  const void *vocabulary);

#endif

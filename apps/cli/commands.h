// apps/cli is the `quern` program. It uses the library only through quern.h, as any other program
// would.
//
// main.c holds the table of commands, and options.c the table of options, from which both the
// parser and --help are made. Most commands are one file of the same name; pull, path, list and rm
// are in manage.c, batch in serve.c, and ps and stop in remote.c. A command finds or downloads its
// model through apps/store, and opens it with model.h. `run` sends messages with conversation.h,
// from the line editor (chat.h) or from its arguments. `serve` hands the open model, or the names
// of several, to apps/server.
//
// A command prints its result on standard output and everything else on standard error (streams.h).
// On failure it fills `error`, which main.c prints.
#ifndef QUERN_CLI_COMMANDS_H
#define QUERN_CLI_COMMANDS_H

#include "cli/options.h"

enum status command_run(const struct options *options, struct error *error);
enum status command_serve(const struct options *options, struct error *error);
enum status command_batch(const struct options *options, struct error *error);
enum status command_embed(const struct options *options, struct error *error);
enum status command_ps(const struct options *options, struct error *error);
enum status command_stop(const struct options *options, struct error *error);
enum status command_pull(const struct options *options, struct error *error);
enum status command_path(const struct options *options, struct error *error);
enum status command_list(const struct options *options, struct error *error);
enum status command_rm(const struct options *options, struct error *error);
enum status command_info(const struct options *options, struct error *error);
enum status command_quantize(const struct options *options, struct error *error);
enum status command_tokenize(const struct options *options, struct error *error);
enum status command_logits(const struct options *options, struct error *error);
enum status command_perplexity(const struct options *options, struct error *error);
enum status command_check(const struct options *options, struct error *error);
enum status command_bench(const struct options *options, struct error *error);

#endif

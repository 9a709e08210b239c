#include "base/numbers.h"
#include "cli/commands.h"
#include "cli/streams.h"
#include "cli/unsupported.h"
#include "server/flags.h"
#include "store/name.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_USAGE = 2 };

// clang-format off
static const struct command commands[] = {
    {"run", {"MODEL", "[PROMPT]"},
     OPTIONS_RUN | OPTIONS_REPLY | OPTIONS_MEDIA | OPTIONS_CACHE | OPTIONS_TEMPLATE | OPTIONS_ENGINE,
     "Answer a prompt and any piped input, or chat in the terminal", command_run},
    {"serve", {"[MODEL...]"},
     OPTIONS_SERVE | OPTIONS_REQUESTS | OPTIONS_REPLY | OPTIONS_CACHE | OPTIONS_TEMPLATE |
     OPTIONS_ENGINE,
     "Serve a chat page and the OpenAI, Anthropic and Ollama APIs", command_serve},
    {"batch", {"MODEL", "IN", "OUT"},
     OPTIONS_REQUESTS | OPTIONS_REPLY | OPTIONS_CACHE | OPTIONS_TEMPLATE | OPTIONS_ENGINE,
     "Answer a file of requests in OpenAI's batch format, or go on with one", command_batch},
    {"embed", {"MODEL"}, OPTIONS_EMBED | OPTIONS_ENGINE,
     "Turn each line of standard input into a vector, or score it for a query", command_embed},
    {"ps", {NULL}, OPTIONS_REMOTE | OPTIONS_JSON,
     "List the models that a running server has loaded", command_ps},
    {"stop", {"MODEL"}, OPTIONS_REMOTE,
     "Ask a running server to unload a model", command_stop},
    {"pull", {"MODEL"}, 0,
     "Download a model or bring it up to date, and print its path", command_pull},
    {"path", {"MODEL"}, 0,
     "Print a model's path, and download it only if it is missing", command_path},
    {"list", {NULL}, OPTIONS_JSON,
     "List the models on this machine, with those of Ollama and LM Studio", command_list},
    {"rm", {"MODEL"}, 0,
     "Delete a downloaded model", command_rm},
    {"info", {"MODEL"}, OPTIONS_JSON | OPTIONS_ENGINE,
     "Describe a model and the memory it would take on this machine", command_info},
    {"quantize", {"MODEL", "OUT"}, OPTIONS_QUANTIZE,
     "Write a smaller copy of a model, as an MLX folder or as OUT.gguf", command_quantize},
    {"tokenize", {"MODEL"}, 0,
     "Turn standard input into a JSON array of token ids", command_tokenize},
    {"logits", {"MODEL"}, OPTIONS_LOGITS | OPTIONS_MEDIA | OPTIONS_ENGINE,
     "Write the logits that follow each of some token ids", command_logits},
    {"perplexity", {"MODEL", "FILE"}, OPTIONS_PERPLEXITY | OPTIONS_JSON | OPTIONS_ENGINE,
     "Measure how well a model predicts a text", command_perplexity},
    {"bench", {"MODEL"}, OPTIONS_BENCH | OPTIONS_MEDIA | OPTIONS_JSON | OPTIONS_ENGINE,
     "Measure prefill and decode speed", command_bench},
    {"check", {NULL}, OPTIONS_CHECK,
     "Check that a device computes correctly, and measure its bandwidth", command_check},
};
// clang-format on

static void print_commands(FILE *stream) {
    fputs("Quern runs language models on your own machine.\n\n"
          "Usage: quern COMMAND [ARGUMENTS]\n\n",
          stream);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(stream, "  %-12s%s\n", commands[i].name, commands[i].summary);
    fputs(
        "\nMODEL is a folder, a .gguf file, a Hugging Face name (org/name, org/name:Q4_K_M)\n"
        "or a short name such as gemma4:e2b.\n"
        "'quern COMMAND --help' lists a command's options; 'quern --version' prints the version.\n",
        stream);
}

static void print_help(const struct command *command) {
    options_print_help(command);
    if (command->run != command_pull)
        return;
    puts("\nMODEL is org/name, org/name:QUANT for one GGUF file, or a short name:");
    for (const struct short_name *known = short_names; known->name; known++)
        printf("  %-15s%s\n", known->name, known->target);
}

static const struct command *find_command(const char *name) {
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (!strcmp(commands[i].name, name))
            return &commands[i];
    return NULL;
}

static int finish(enum status status, struct error *error) {
    if (status == STATUS_OK)
        status = output_flush(error);
    if (status == STATUS_OK || status == STATUS_CANCELLED)
        return EXIT_SUCCESS;
    fprintf(stderr, "quern: %s\n", with_flags(error->status, error->message).message);
    return EXIT_FAILURE;
}

static int run_command(const char *name, int count, char **arguments) {
    struct error error = {0};
    const struct command *command = find_command(name);
    if (!command) {
        if (unsupported_check(name, &error) == STATUS_OK)
            error_set(&error, STATUS_ARGUMENT, "there is no command '%s'", name);
        fprintf(stderr, "quern: %s; see 'quern --help'\n", error.message);
        return EXIT_USAGE;
    }
    struct options options;
    if (options_parse(command, count, arguments, &options, &error) != STATUS_OK) {
        fprintf(stderr, "quern: %s; see 'quern %s --help'\n", error.message, command->name);
        return EXIT_USAGE;
    }
    if (options.help)
        print_help(command);
    return finish(options.help ? STATUS_OK : command->run(&options, &error), &error);
}

int main(int count, char **arguments) {
    // A closed pipe or socket, or a limit on file size, is reported by the write that meets it.
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    if (count < 2) {
        print_commands(stderr);
        return EXIT_USAGE;
    }
    const char *name = arguments[1];
    bool help = !strcmp(name, "--help") || !strcmp(name, "-h") || !strcmp(name, "help");
    if (help && count > 2)
        return run_command(arguments[2], 1, (char *[]){"--help"});
    if (help)
        print_commands(stdout);
    else if (!strcmp(name, "--version"))
        printf("quern %s\n", quern_version());
    else
        return run_command(name, count - 2, arguments + 2);
    return finish(STATUS_OK, &(struct error){0});
}

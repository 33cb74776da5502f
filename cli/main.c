/* The command line: which command, with what. */
#include "cli.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_WRONG_CALL = 2, KEEP_GOING = -1 };

static const struct flag {
    struct option option;
    const char *help;
} flags[] = {
    {{"device", required_argument, NULL, 'd'},
     "--device D  cpu, cuda or cuda:N; by default the first GPU, or cpu if there is none"},
    {{"route", required_argument, NULL, 'r'},
     "--route R   auto, cached (through the page cache) or uncached (O_DIRECT)"},
    {{"cache", required_argument, NULL, 'c'},
     "--cache C   what route auto does with uncached data: auto, keep or bypass"},
    {{"json", no_argument, NULL, 'j'}, "--json      print JSON"},
    {{"help", no_argument, NULL, 'h'}, "--help      print this"},
};
enum { FLAG_COUNT = sizeof flags / sizeof *flags };

static const struct command {
    const char *name, *operands;
    int operand_count;
    const char *flags, *summary;
    duct_status (*run)(const struct invocation *invocation, duct_error *error);
} commands[] = {
    {"inspect", "PATH", 1, "jh", "list the tensors", command_inspect},
    {"cat", "PATH NAME", 2, "rch",
     "write a tensor's elements to standard output, in C order, little-endian", command_cat},
    {"load", "PATH", 1, "drcjh", "load everything, and report the speed and the routes",
     command_load},
    {"verify", "PATH", 1, "rch", "check the structure and read every byte", command_verify},
};
enum { COMMAND_COUNT = sizeof commands / sizeof *commands };

static const char path_help[] = "PATH is a safetensors file, an index file or a model folder.";

duct_status fail_for(const char *path, duct_status status, const char *message, duct_error *error) {
    duct_error named = {.status = status};
    snprintf(named.message, sizeof named.message, "%.500s: %.500s", path, message);
    *error = named;
    return status;
}

static void print_help(FILE *out) {
    fputs("tensorduct moves tensors between storage and GPU memory.\n\n"
          "usage: tensorduct COMMAND [OPTIONS] OPERANDS\n\n",
          out);
    for (const struct command *command = commands; command < commands + COMMAND_COUNT; command++)
        fprintf(out, "  %-7s %-9s  %s\n", command->name, command->operands, command->summary);
    fprintf(out,
            "\n%s\n"
            "`tensorduct COMMAND --help` lists a command's options; --version gives the version.\n"
            "Settings come from the environment: TENSORDUCT_THREADS, TENSORDUCT_LOG and others.\n"
            "The exit status is 0 for success, 1 for a failure, 2 for a wrong call.\n",
            path_help);
}

static void print_command_help(const struct command *command) {
    printf("usage: tensorduct %s [OPTIONS] %s\n\n%c%s.\n%s\n\n", command->name, command->operands,
           toupper((unsigned char)command->summary[0]), command->summary + 1, path_help);
    for (const struct flag *flag = flags; flag < flags + FLAG_COUNT; flag++)
        if (strchr(command->flags, flag->option.val))
            printf("  %s\n", flag->help);
}

__attribute__((format(printf, 1, 2))) static int wrong_call(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("tensorduct: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\nTry `tensorduct --help`.\n", stderr);
    va_end(arguments);
    return EXIT_WRONG_CALL;
}

static bool parse_device(const char *text, int *device) {
    static const char prefix[] = "cuda:";
    *device = strcmp(text, "cpu") == 0 ? DEVICE_HOST : 0;
    if (strncmp(text, prefix, strlen(prefix)) != 0)
        return *device == DEVICE_HOST || strcmp(text, "cuda") == 0;
    const char *digits = text + strlen(prefix);
    *device = (int)strtol(digits, NULL, 10);
    return *digits && strlen(digits) < 6 && !digits[strspn(digits, "0123456789")];
}

/* Both return an exit status, or KEEP_GOING. */
static int take_flag(int flag, const char *value, struct invocation *invocation) {
    duct_error error;
    invocation->json |= flag == 'j';
    if (flag == 'd' && !parse_device(value, &invocation->device))
        return wrong_call("device is '%s', but must be cpu, cuda or cuda:N", value);
    if ((flag == 'r' && duct_route_parse(value, &invocation->load.route, &error)) ||
        (flag == 'c' && duct_cache_parse(value, &invocation->load.cache, &error)))
        return wrong_call("%s", error.message);
    return KEEP_GOING;
}

static int parse(const struct command *command, int count, char **words,
                 struct invocation *invocation) {
    struct option options[FLAG_COUNT + 1] = {0}, *next = options;
    for (const struct flag *flag = flags; flag < flags + FLAG_COUNT; flag++)
        if (strchr(command->flags, flag->option.val))
            *next++ = flag->option;
    for (int flag; (flag = getopt_long(count, words, ":h", options, NULL)) != -1;) {
        if (flag == 'h') {
            print_command_help(command);
            return EXIT_SUCCESS;
        }
        if (flag == ':')
            return wrong_call("%s needs a value", words[optind - 1]);
        if (flag == '?')
            return wrong_call("%s has no option %s", command->name, words[optind - 1]);
        int outcome = take_flag(flag, optarg, invocation);
        if (outcome != KEEP_GOING)
            return outcome;
    }
    if (count - optind != command->operand_count)
        return wrong_call("%s takes %s", command->name, command->operands);
    invocation->path = words[optind];
    invocation->name = words[optind + 1];
    return KEEP_GOING;
}

static int run_command(const struct command *command, int count, char **words) {
    struct invocation invocation = {.device = DEVICE_ANY, .load = DUCT_LOAD_OPTIONS_INIT};
    int outcome = parse(command, count, words, &invocation);
    if (outcome != KEEP_GOING)
        return outcome;
    duct_error error;
    duct_status status = command->run(&invocation, &error);
    duct_engine_trim(NULL);
    if (!status && (fflush(stdout) != 0 || ferror(stdout)))
        status = fail_for("standard output", DUCT_ERROR_IO, strerror(errno), &error);
    if (status)
        fprintf(stderr, "tensorduct: %s\n", error.message);
    return status ? EXIT_FAILURE : EXIT_SUCCESS;
}

int main(int count, char **words) {
    if (count < 2) {
        print_help(stderr);
        return EXIT_WRONG_CALL;
    }
    if (!strcmp(words[1], "--help") || !strcmp(words[1], "-h") || !strcmp(words[1], "help")) {
        print_help(stdout);
        return EXIT_SUCCESS;
    }
    if (!strcmp(words[1], "--version")) {
        printf("tensorduct %s\n", duct_version());
        return EXIT_SUCCESS;
    }
    for (const struct command *command = commands; command < commands + COMMAND_COUNT; command++)
        if (!strcmp(words[1], command->name))
            return run_command(command, count - 1, words + 1);
    return wrong_call("there is no command '%s'", words[1]);
}

/* Parses the command line, and runs the command. */
#include "cli.h"
#include "output.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { EXIT_WRONG_CALL = 2, KEEP_GOING = -1 };

static const struct flag {
    struct option option;
    const char *help;
} flags[] = {
    {{"device", required_argument, NULL, 'd'},
     "--device D   cpu, cuda or cuda:N; by default the first GPU, or cpu if there is none"},
    {{"route", required_argument, NULL, 'r'},
     "--route R    auto, cached (the page cache), uncached (O_DIRECT), cufile, fgds or remote"},
    {{"cache", required_argument, NULL, 'c'},
     "--cache C    what route auto does with uncached data: auto, keep or bypass"},
    {{"part", required_argument, NULL, 'p'},
     "--part P     only the tensors whose names start with P and a dot, without that prefix"},
    {{"format", required_argument, NULL, 'f'},
     "--format F   safetensors, torch or zarr; by default what DST's ending says"},
    {{"dtype", required_argument, NULL, 'y'},
     "--dtype T    cast the floating-point tensors to float64, float32, float16 or bfloat16"},
    {{"max-shard-size", required_argument, NULL, 'm'},
     "--max-shard-size S\n               write a set of files with an index, each with at most "
     "this, such as 5GB"},
    {{"compress", no_argument, NULL, 'z'},
     "--compress   without loss, into DST.zarr, or into model.zarr in a model folder DST/"},
    {{"chunks", required_argument, NULL, 'k'},
     "--chunks L   of Zarr, such as 1,180,-1 or time=1,lat=180; -1 is a whole axis"},
    {{"shards", required_argument, NULL, 'n'},
     "--shards L   likewise, or none; by default a Zarr source keeps its chunks and shards"},
    {{"budget", required_argument, NULL, 'b'},
     "--budget S   the memory for rechunking; by default 4G, or a quarter of what is free"},
    {{"no-atomic", no_argument, NULL, 'a'}, "--no-atomic  remove the old DST first"},
    {{"overwrite", no_argument, NULL, 'o'},
     "--overwrite  replace a model folder's different files, or a Zarr dataset's arrays"},
    {{"require", required_argument, NULL, 'q'},
     "--require R  exit with 1 unless this route works, and cufile or fgds by DMA"},
    {{"size", required_argument, NULL, 's'},
     "--size S     of the test file, such as 4G; by default 1G"},
    {{"tune", no_argument, NULL, 'u'},
     "--tune       sweep the block size, the depth and the threads, and print the best"},
    {{"timeout", required_argument, NULL, 't'},
     "--timeout T  the seconds that a route's trial may take; by default 30"},
    {{"json", no_argument, NULL, 'j'}, "--json       print JSON"},
    {{"help", no_argument, NULL, 'h'}, "--help       print this"},
};
enum { FLAG_COUNT = sizeof flags / sizeof *flags };

static const char path_help[] =
    "PATH is a safetensors, torch.save, GGUF or NumPy file, an index file, a model folder,\n"
    "a torch.distributed.checkpoint folder, a Zarr array or group, or the URL of one:\n"
    "http(s)://, s3://, gs://, az:// or abfs://.";

static const struct command {
    const char *name, *operands;
    int least_operands, most_operands;
    const char *flags, *summary, *operand_help;
    duct_status (*run)(const struct invocation *invocation, duct_error *error);
} commands[] = {
    {"inspect", "PATH", 1, 1, "pjh", "list the tensors", path_help, command_inspect},
    {"cat", "PATH NAME", 2, 2, "prch",
     "write a tensor's elements to standard output, in C order, little-endian", path_help,
     command_cat},
    {"load", "PATH", 1, 1, "pdrcjh", "load everything, and report the speed and the routes",
     path_help, command_load},
    {"verify", "PATH", 1, 1, "prch", "check the structure, every byte and every checksum",
     path_help, command_verify},
    {"convert", "SRC DST", 2, 2, "pfymzknbaorch",
     "write the tensors of SRC in another format or dtype, atomically",
     "DST ends in .safetensors, .zarr, .pt, .pth, .bin or .ckpt, or is a folder. It may be a URL:\n"
     "s3://, gs://, az:// or abfs://. TENSORDUCT_TARGET_OPTIONS gives it storage options of its "
     "own.",
     command_convert},
    {"doctor", "[DIR]", 0, 1, "qtjh",
     "say whether GPUDirect Storage works here, and what to change",
     "DIR is a folder, by default this one, or a file, which is only read.", command_doctor},
    {"bench", "DIR", 1, 1, "dsutjh",
     "measure the disk, the GPU's link, and every route against them",
     "DIR is a folder with room for the test file, which is removed.", command_bench},
};
enum { COMMAND_COUNT = sizeof commands / sizeof *commands };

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
           toupper((unsigned char)command->summary[0]), command->summary + 1,
           command->operand_help);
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

/* These return an exit status, or KEEP_GOING. */
static int take_diagnosis_flag(int flag, const char *value, struct invocation *invocation) {
    duct_error error;
    duct_route route = DUCT_ROUTE_DEFAULT;
    char *end = NULL;
    invocation->tune |= flag == 'u';
    if ((flag == 'q' && duct_route_parse(value, &route, &error)) ||
        (flag == 's' && duct_size_parse(value, &invocation->nbytes, &error)))
        return wrong_call("%s", error.message);
    if (route > LAST_LOCAL_ROUTE)
        return wrong_call("doctor tries only the routes of local files");
    if (flag == 's' && invocation->nbytes < 1 << 20)
        return wrong_call("size is '%s', but must be 1M or more", value);
    if (flag == 'q') /* `auto` works wherever `cached` does */
        invocation->required_routes |= 1U << (route == DUCT_ROUTE_AUTO ? DUCT_ROUTE_CACHED : route);
    if (flag == 't' && (!((invocation->timeout_seconds = strtod(value, &end)) > 0) || *end))
        return wrong_call("timeout is '%s', but must be a positive number of seconds", value);
    return KEEP_GOING;
}

static int take_flag(int flag, const char *value, struct invocation *invocation) {
    duct_error error;
    invocation->json |= flag == 'j';
    invocation->compress |= flag == 'z';
    invocation->is_not_atomic |= flag == 'a';
    invocation->overwrite |= flag == 'o';
    if (flag == 'd' && !parse_device(value, &invocation->device))
        return wrong_call("device is '%s', but must be cpu, cuda or cuda:N", value);
    if ((flag == 'r' && duct_route_parse(value, &invocation->load.route, &error)) ||
        (flag == 'y' && duct_dtype_parse(value, &invocation->dtype, &error)) ||
        (flag == 'c' && duct_cache_parse(value, &invocation->load.cache, &error)))
        return wrong_call("%s", error.message);
    if (flag == 'p')
        invocation->open.part = value;
    if (flag == 'f')
        invocation->format = value;
    if (flag == 'k')
        invocation->chunks = value;
    if (flag == 'n')
        invocation->shards = value;
    if (flag == 'b' && duct_size_parse(value, &invocation->budget_bytes, &error))
        return wrong_call("%s", error.message);
    if (flag == 'm' && (duct_shard_size_parse(value, &invocation->max_shard_bytes, NULL) ||
                        !invocation->max_shard_bytes))
        return wrong_call("max-shard-size is '%s', but must be a size such as 500MB or 5GB", value);
    return take_diagnosis_flag(flag, value, invocation);
}

/* Turns a file:// URL of this machine into its path, in place. */
static char *without_file_scheme(char *word) {
    size_t skipped = !strncasecmp(word, "file:///", strlen("file:///")) ? strlen("file://")
                     : !strncasecmp(word, "file://localhost/", strlen("file://localhost/"))
                         ? strlen("file://localhost")
                         : 0;
    if (!skipped)
        return word;
    char *to = word;
    for (const char *from = word + skipped; *from; to++) {
        long code =
            *from == '%' && isxdigit((unsigned char)from[1]) && isxdigit((unsigned char)from[2])
                ? strtol((char[]){from[1], from[2], '\0'}, NULL, 16)
                : 0;
        *to = (char)(code ? code : *from);
        from += code ? strlen("%00") : 1;
    }
    *to = '\0';
    return word;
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
    if (count - optind < command->least_operands || count - optind > command->most_operands)
        return wrong_call("%s takes %s", command->name, command->operands);
    invocation->path = count > optind ? without_file_scheme(words[optind]) : ".";
    invocation->name = count > optind + 1 ? words[optind + 1] : NULL;
    if (command->run == command_convert)
        invocation->name = without_file_scheme(words[optind + 1]);
    return KEEP_GOING;
}

static int run_command(const struct command *command, int count, char **words) {
    struct invocation invocation = {
        .device = DEVICE_ANY, .open = DUCT_OPEN_OPTIONS_INIT, .load = DUCT_LOAD_OPTIONS_INIT};
    invocation.load.as_opened = DUCT_ON;
    int outcome = parse(command, count, words, &invocation);
    if (outcome != KEEP_GOING)
        return outcome;
    duct_error error;
    duct_status status = command->run(&invocation, &error);
    duct_engine_trim(NULL);
    if (!status && (fflush(stdout) != 0 || ferror(stdout)))
        status = fail_for("standard output", DUCT_ERROR_IO, strerror(errno), &error);
    fflush(stdout); /* so that the message comes last if both go to one terminal */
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

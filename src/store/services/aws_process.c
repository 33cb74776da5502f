#include "store/services/aws_process.h"

#include "base/bytes.h"
#include "base/error.h"
#include "base/thread.h"

#include <fcntl.h>
#include <json.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define PROCESS "the AWS profile's credential_process"
enum { OUTPUT, ERRORS, STREAMS };
enum { POLL_MILLISECONDS = 50, MOST_PRINTED_BYTES = 1 << 20 };

size_t aws_split_words(char *text) {
    size_t count = 0;
    for (char *to = text; *(text += strspn(text, " \t")); count++) {
        char quote = '\0';
        for (; *text && (quote || !strchr(" \t", *text)); text++) {
            if (*text == '\\' && text[1] && (!quote || (quote == '"' && strchr("\"\\", text[1]))))
                *to++ = *++text;
            else if (quote ? *text == quote : *text == '"' || *text == '\'')
                quote = (char)(quote ? '\0' : *text);
            else
                *to++ = *text;
        }
        if (quote)
            return 0;
        text += *text != '\0';
        *to++ = '\0';
    }
    return count;
}

/* Returns an errno. The engine's threads block signals, which the child must not inherit. */
static int spawn(char *const *words, const int *write_ends, pid_t *child) {
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    int number = posix_spawn_file_actions_adddup2(&actions, write_ends[OUTPUT], STDOUT_FILENO);
    if (!number)
        number = posix_spawn_file_actions_adddup2(&actions, write_ends[ERRORS], STDERR_FILENO);
    if (!number)
        number = posix_spawnp(child, words[0], &actions, &attributes, words, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return number;
}

/* Reads both streams to their ends. There is no time limit, since it may wait for a person. */
static duct_status collect(const int *read_ends, struct bytes *printed, duct_error *error) {
    struct pollfd streams[STREAMS] = {{read_ends[OUTPUT], POLLIN, 0},
                                      {read_ends[ERRORS], POLLIN, 0}};
    while (streams[OUTPUT].fd >= 0 || streams[ERRORS].fd >= 0) {
        if (thread_should_stop())
            return FAIL(error, DUCT_ERROR_CANCELLED, PROCESS " was cancelled");
        if (printed[OUTPUT].length + printed[ERRORS].length > MOST_PRINTED_BYTES)
            return FAIL(error, DUCT_ERROR_PERMISSION, PROCESS " prints more than 1 MiB");
        int ready = poll(streams, STREAMS, POLL_MILLISECONDS);
        for (int index = 0; ready > 0 && index < STREAMS; index++) {
            char block[4096];
            if (!streams[index].revents)
                continue;
            ssize_t length = read(streams[index].fd, block, sizeof block);
            if (length > 0)
                bytes_add(&printed[index], block, (size_t)length);
            else if (length == 0 || errno != EINTR)
                streams[index].fd = -1;
        }
    }
    return bytes_text(&printed[OUTPUT]) && bytes_text(&printed[ERRORS]) ? DUCT_OK
                                                                        : fail_memory(error);
}

/* If the program ignores SIGCHLD there is no exit status, and the output alone decides. */
static duct_status finish(pid_t child, const int *read_ends, struct bytes *printed,
                          duct_error *error) {
    duct_status status = collect(read_ends, printed, error);
    if (status)
        kill(child, SIGKILL);
    int outcome = 0;
    while (waitpid(child, &outcome, 0) < 0 && errno == EINTR)
        continue;
    if (status || !outcome)
        return status;
    size_t length = printed[ERRORS].length;
    length -= length && printed[ERRORS].data[length - 1] == '\n';
    return FAIL(error, DUCT_ERROR_PERMISSION, PROCESS " failed%s%.*s", length ? ": " : "",
                (int)length, printed[ERRORS].data);
}

static duct_status run(char *const *words, struct bytes *printed, duct_error *error) {
    int read_ends[STREAMS], write_ends[STREAMS], number = 0;
    for (int index = 0; index < STREAMS; index++) {
        int ends[2] = {-1, -1};
        number = pipe2(ends, O_CLOEXEC) == 0 ? number : errno;
        read_ends[index] = ends[0], write_ends[index] = ends[1];
    }
    pid_t child = 0;
    number = number ? number : spawn(words, write_ends, &child);
    for (int index = 0; index < STREAMS; index++)
        if (write_ends[index] >= 0)
            close(write_ends[index]);
    /* Not the errno's own status: a missing command must not pass for a missing object. */
    duct_status status = number ? FAIL(error, DUCT_ERROR_PERMISSION, PROCESS " cannot start %s: %s",
                                       words[0], strerror(number))
                                : finish(child, read_ends, printed, error);
    for (int index = 0; index < STREAMS; index++)
        if (read_ends[index] >= 0)
            close(read_ends[index]);
    return status;
}

/* NULL unless it is one line of text, as a header must be. */
static const char *member(json_object *answer, const char *name, struct arena *arena,
                          bool *lacks_memory) {
    json_object *value = json_object_object_get(answer, name);
    const char *text = json_object_get_string(value);
    if (!json_object_is_type(value, json_type_string) || !*text || strpbrk(text, "\r\n"))
        return NULL;
    text = arena_copy_text(arena, text, strlen(text));
    *lacks_memory |= !text;
    return text;
}

static duct_status take_answer(const char *text, struct storage_options *options,
                               duct_error *error) {
    json_object *answer = json_tokener_parse(text);
    bool lacks_memory = false;
    int version = json_object_get_int(json_object_object_get(answer, "Version"));
    options->key = member(answer, "AccessKeyId", &options->arena, &lacks_memory);
    options->secret = member(answer, "SecretAccessKey", &options->arena, &lacks_memory);
    options->aws_token = member(answer, "SessionToken", &options->arena, &lacks_memory);
    const char *expiry = member(answer, "Expiration", &options->arena, &lacks_memory);
    json_object_put(answer);
    if (lacks_memory)
        return fail_memory(error);
    if (version != 1 || !options->key || !options->secret ||
        (expiry && !storage_options_read_time(expiry, &options->expires)))
        return FAIL(error, DUCT_ERROR_PERMISSION,
                    PROCESS " must print JSON with Version 1, AccessKeyId and SecretAccessKey, "
                            "and any Expiration in ISO 8601");
    return DUCT_OK;
}

duct_status aws_process_run(const char *command, struct storage_options *options,
                            duct_error *error) {
    char *text = arena_copy_text(&options->arena, command, strlen(command));
    size_t count = text ? aws_split_words(text) : 0;
    if (text && !count)
        return FAIL(error, DUCT_ERROR_ARGUMENT, PROCESS " has a quote that is not closed");
    char **words = text ? calloc(count + 1, sizeof *words) : NULL;
    if (!words)
        return fail_memory(error);
    for (size_t index = 0; index < count; index++, text += strlen(text) + 1)
        words[index] = text;
    struct bytes printed[STREAMS] = {{0}};
    duct_status status = run(words, printed, error);
    if (!status)
        status = take_answer(printed[OUTPUT].data, options, error);
    bytes_free(&printed[OUTPUT]);
    bytes_free(&printed[ERRORS]);
    free(words);
    return status;
}

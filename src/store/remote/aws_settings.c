#include "store/remote/aws_settings.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/settings.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum setting { KEY, SECRET, TOKEN, REGION, ENDPOINT, CA_BUNDLE, SETTING_COUNT };

static const struct {
    const char *in_file, *variables[2];
} names[SETTING_COUNT] = {
    [KEY] = {"aws_access_key_id", {"AWS_ACCESS_KEY_ID"}},
    [SECRET] = {"aws_secret_access_key", {"AWS_SECRET_ACCESS_KEY"}},
    [TOKEN] = {"aws_session_token", {"AWS_SESSION_TOKEN"}},
    [REGION] = {"region", {"AWS_REGION", "AWS_DEFAULT_REGION"}},
    [ENDPOINT] = {"endpoint_url", {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}},
    [CA_BUNDLE] = {"ca_bundle", {"AWS_CA_BUNDLE"}},
};

struct profile {
    const char *name;
    struct arena *arena;
    const char *values[SETTING_COUNT];
    bool is_found, lacks_memory;
};

static const char *keep(struct profile *profile, const char *text) {
    const char *copy = text && *text ? arena_copy_text(profile->arena, text, strlen(text)) : NULL;
    profile->lacks_memory |= text && *text && !copy;
    return copy;
}

static char *trimmed(char *text) {
    text += strspn(text, " \t");
    for (size_t length = strlen(text); length && isspace((unsigned char)text[length - 1]);)
        text[--length] = '\0';
    return text;
}

/* The config file writes "[profile name]", and the credentials file "[name]". */
static bool is_section_of(char *line, const char *name) {
    line[strcspn(line, "]")] = '\0';
    line = trimmed(line + 1);
    if (strncmp(line, "profile", 7) == 0 && isspace((unsigned char)line[7]))
        line = trimmed(line + 7);
    return strcmp(line, name) == 0;
}

static void take_line(struct profile *profile, char *line) {
    char *value = strchr(line, '=');
    if (!value)
        return;
    *value = '\0';
    for (size_t index = 0; index < SETTING_COUNT; index++)
        if (!profile->values[index] && strcasecmp(trimmed(line), names[index].in_file) == 0)
            profile->values[index] = keep(profile, trimmed(value + 1));
}

static void read_file(struct profile *profile, const char *variable, const char *name) {
    const char *path = from_environment(variable), *home = from_environment("HOME");
    char in_home[PATH_MAX];
    bool is_in_home = !path || strncmp(path, "~/", 2) == 0;
    if (is_in_home)
        snprintf(in_home, sizeof in_home, "%s/%s", home ? home : "", path ? path + 2 : name);
    FILE *file = fopen(is_in_home ? in_home : path, "re");
    char *line = NULL;
    bool is_inside = false;
    for (size_t capacity = 0; file && getline(&line, &capacity, file) > 0;) {
        char *text = trimmed(line + (strncmp(line, "\xef\xbb\xbf", 3) == 0 ? 3 : 0));
        if (*text == '[')
            profile->is_found |= is_inside = is_section_of(text, profile->name);
        else if (is_inside)
            take_line(profile, text);
    }
    free(line);
    if (file)
        fclose(file);
}

static const char *variable_for(struct profile *profile, enum setting setting) {
    const char *const *variables = names[setting].variables;
    const char *text = from_environment(variables[0]);
    return keep(profile, text || !variables[1] ? text : from_environment(variables[1]));
}

static const char *choose(struct profile *profile, enum setting setting, const char *given) {
    const char *found = given ? given : variable_for(profile, setting);
    return found ? found : profile->values[setting];
}

/* The three come from one place: a token is of no use with another's key. */
static void choose_credentials(struct storage_options *options, struct profile *profile) {
    options->aws_token = options->token;
    if (options->key || options->secret)
        return;
    bool is_from_variables = !options->profile && from_environment(names[KEY].variables[0]);
    const char **fields[] = {&options->key, &options->secret, &options->aws_token};
    for (enum setting setting = KEY; setting <= TOKEN; setting++)
        *fields[setting] =
            is_from_variables ? variable_for(profile, setting) : profile->values[setting];
}

duct_status aws_settings_complete(struct storage_options *options, duct_error *error) {
    const char *named = options->profile ? options->profile : from_environment("AWS_PROFILE");
    struct profile profile = {.name = named ? named : "default", .arena = &options->arena};
    read_file(&profile, "AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials");
    read_file(&profile, "AWS_CONFIG_FILE", ".aws/config");
    choose_credentials(options, &profile);
    options->region = choose(&profile, REGION, options->region);
    options->aws_endpoint_url = choose(&profile, ENDPOINT, options->endpoint_url);
    options->ca_bundle = choose(&profile, CA_BUNDLE, options->ca_bundle);
    if (profile.lacks_memory)
        return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
    if (options->is_anonymous)
        return DUCT_OK;
    if (named && !profile.is_found && !options->key)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "AWS's files have no profile '%s'", named);
    if (!options->key != !options->secret)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "an access key needs its secret, and the reverse");
    return DUCT_OK;
}

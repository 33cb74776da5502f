#include "store/services/aws_settings.h"

#include "base/error.h"
#include "base/settings.h"
#include "store/services/aws_process.h"
#include "store/services/credentials.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum setting {
    KEY,
    SECRET,
    TOKEN,
    OLD_TOKEN,
    ROLE,
    WEB_IDENTITY,
    SSO_ROLE,
    SSO_ACCOUNT,
    LOGIN,
    PROCESS,
    IGNORES_ENDPOINTS,
    REGION,
    ENDPOINT,
    CA_BUNDLE,
    ADDRESSING,
    SERVICES,
    SETTING_COUNT
};

static const struct {
    const char *in_file, *variables[2];
} names[SETTING_COUNT] = {
    [KEY] = {"aws_access_key_id", {"AWS_ACCESS_KEY_ID"}},
    [SECRET] = {"aws_secret_access_key", {"AWS_SECRET_ACCESS_KEY"}},
    [TOKEN] = {"aws_session_token", {"AWS_SESSION_TOKEN"}},
    [OLD_TOKEN] = {"aws_security_token", {"AWS_SECURITY_TOKEN"}},
    [ROLE] = {"role_arn", {NULL}},
    [WEB_IDENTITY] = {"web_identity_token_file", {"AWS_WEB_IDENTITY_TOKEN_FILE"}},
    [SSO_ROLE] = {"sso_role_name", {NULL}},
    [SSO_ACCOUNT] = {"sso_account_id", {NULL}},
    [LOGIN] = {"login_session", {NULL}},
    [PROCESS] = {"credential_process", {NULL}},
    [IGNORES_ENDPOINTS] = {"ignore_configured_endpoint_urls",
                           {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"}},
    [REGION] = {"region", {"AWS_REGION", "AWS_DEFAULT_REGION"}},
    [ENDPOINT] = {"endpoint_url", {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}},
    [CA_BUNDLE] = {"ca_bundle", {"AWS_CA_BUNDLE"}},
    [ADDRESSING] = {"addressing_style", {NULL}},
    [SERVICES] = {"services", {NULL}},
};

struct profile {
    const char *name;
    struct arena *arena;
    const char *values[SETTING_COUNT];
    bool is_found, has_key_in_credentials_file, lacks_memory;
};

/* Only its first line, since another would start a header. */
static const char *keep(struct profile *profile, const char *text) {
    const char *copy =
        text && *text ? arena_copy_text(profile->arena, text, strcspn(text, "\r\n")) : NULL;
    profile->lacks_memory |= text && *text && !copy;
    return copy;
}

static char *trimmed(char *text) {
    text += strspn(text, " \t");
    for (size_t length = strlen(text); length && isspace((unsigned char)text[length - 1]);)
        text[--length] = '\0';
    return text;
}

/* The config file writes "[profile name]", "[services name]" or "[default]", and may quote the
 * name. The credentials file, which has no `kind`, writes "[name]". */
static bool is_section_of(char *line, const char *kind, const char *name) {
    line[strcspn(line, "]")] = '\0';
    line = trimmed(line + 1);
    if (!kind || (strcmp(kind, "profile") == 0 && strcmp(line, "default") == 0))
        return strcmp(line, name) == 0;
    return aws_split_words(line) == 2 && strcmp(line, kind) == 0 &&
           strcmp(line + strlen(kind) + 1, name) == 0;
}

struct section {
    const char *kind, *name;
    const char *values[SETTING_COUNT];
    /* A key with no value, whose settings are indented further. */
    enum { IN_NONE, IN_S3, IN_OTHER } group;
    size_t group_indent;
};

static void take_line(struct profile *profile, struct section *section, char *line, size_t indent) {
    char *value = strpbrk(line, "=:");
    if (!value || *line == '#' || *line == ';')
        return;
    *value++ = '\0';
    line = trimmed(line), value = trimmed(value);
    if (!section->group || indent <= section->group_indent) {
        section->group = *value ? IN_NONE : strcasecmp(line, "s3") == 0 ? IN_S3 : IN_OTHER;
        section->group_indent = indent;
    }
    for (size_t index = 0; section->group != IN_OTHER && index < SETTING_COUNT; index++)
        if (!section->values[index] && strcasecmp(line, names[index].in_file) == 0)
            section->values[index] = keep(profile, value);
}

static void read_file(struct profile *profile, struct section *section, const char *variable,
                      const char *name) {
    const char *path = from_environment(variable), *home = from_environment("HOME");
    char in_home[PATH_MAX];
    bool is_in_home = !path || strncmp(path, "~/", 2) == 0;
    if (is_in_home)
        snprintf(in_home, sizeof in_home, "%s/%s", home ? home : "", path ? path + 2 : name);
    FILE *file = fopen(is_in_home ? in_home : path, "re");
    char *line = NULL;
    bool is_inside = false;
    for (size_t capacity = 0; file && getline(&line, &capacity, file) > 0;) {
        char *start = line + (strncmp(line, "\xef\xbb\xbf", 3) == 0 ? 3 : 0),
             *text = trimmed(start);
        if (*text == '[') {
            profile->is_found |= is_inside = is_section_of(text, section->kind, section->name);
            section->group = IN_NONE;
        } else if (is_inside) {
            take_line(profile, section, text, (size_t)(text - start));
        }
    }
    free(line);
    if (file)
        fclose(file);
}

/* The credentials file comes first, and if it has a key, the other's token is not that key's. */
static void read_profile(struct profile *profile) {
    struct section first = {.name = profile->name},
                   second = {.kind = "profile", .name = profile->name};
    read_file(profile, &first, "AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials");
    read_file(profile, &second, "AWS_CONFIG_FILE", ".aws/config");
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++)
        profile->values[setting] =
            (first.values[setting <= OLD_TOKEN ? KEY : setting] ? first : second).values[setting];
    profile->has_key_in_credentials_file = first.values[KEY] != NULL;
    struct section services = {.kind = "services", .name = profile->values[SERVICES]};
    if (services.name)
        read_file(profile, &services, "AWS_CONFIG_FILE", ".aws/config");
    if (services.values[ENDPOINT])
        profile->values[ENDPOINT] = services.values[ENDPOINT];
}

static const char *variable_for(struct profile *profile, enum setting setting) {
    const char *const *variables = names[setting].variables;
    const char *text = variables[0] ? from_environment(variables[0]) : NULL;
    return keep(profile, text || !variables[1] ? text : from_environment(variables[1]));
}

static const char *choose(struct profile *profile, enum setting setting, const char *given) {
    const char *found = given ? given : variable_for(profile, setting);
    return found ? found : profile->values[setting];
}

/* The three come from one place: a token is of no use with another's key. */
static void take_keys(struct storage_options *options, const char *const *values) {
    options->key = values[KEY];
    options->secret = values[SECRET];
    options->aws_token = values[OLD_TOKEN] ? values[OLD_TOKEN] : values[TOKEN];
}

static duct_status fail_identity(const char *what, duct_error *error) {
    return credentials_fail_without_library(
        what, "s3", "export the keys that `aws configure export-credentials --format env` prints",
        error);
}

/* In the order of botocore's create_credential_resolver. */
static duct_status choose_credentials(struct storage_options *options, struct profile *profile,
                                      duct_error *error) {
    const char *variables[SETTING_COUNT] = {NULL}, *const *values = profile->values;
    for (enum setting setting = KEY; !options->profile && setting <= WEB_IDENTITY; setting++)
        variables[setting] = variable_for(profile, setting);
    if (variables[KEY]) {
        take_keys(options, variables);
        return DUCT_OK;
    }
    if (values[ROLE] && !values[WEB_IDENTITY])
        return fail_identity("the AWS profile's role", error);
    if (variables[WEB_IDENTITY] || values[WEB_IDENTITY])
        return fail_identity("AWS's web identity", error);
    if (values[SSO_ROLE] || values[SSO_ACCOUNT] ||
        (values[LOGIN] && !profile->has_key_in_credentials_file))
        return fail_identity("the AWS profile's single sign-on", error);
    if (values[PROCESS] && !profile->has_key_in_credentials_file)
        return aws_process_run(values[PROCESS], options, error);
    take_keys(options, values);
    if (!options->key && (from_environment("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") ||
                          from_environment("AWS_CONTAINER_CREDENTIALS_FULL_URI")))
        return fail_identity("the container's AWS role", error);
    return DUCT_OK;
}

static void choose_settings(struct storage_options *options, struct profile *profile) {
    const char *ignores = choose(profile, IGNORES_ENDPOINTS, NULL);
    options->aws_endpoint_url = ignores && strcasecmp(ignores, "true") == 0
                                    ? options->endpoint_url
                                    : choose(profile, ENDPOINT, options->endpoint_url);
    options->region = choose(profile, REGION, options->region);
    options->addressing_style = choose(profile, ADDRESSING, options->addressing_style);
    options->ca_bundle = choose(profile, CA_BUNDLE, options->ca_bundle);
}

duct_status aws_settings_complete(struct storage_options *options, duct_error *error) {
    const char *named =
        options->profile ? options->profile : from_environment("AWS_DEFAULT_PROFILE");
    named = named ? named : from_environment("AWS_PROFILE");
    struct profile profile = {.name = named ? named : "default", .arena = &options->arena};
    read_profile(&profile);
    choose_settings(options, &profile);
    duct_status status = DUCT_OK;
    if (!options->is_anonymous && !options->key && !options->secret && !profile.lacks_memory)
        status = named && !profile.is_found
                     ? FAIL(error, DUCT_ERROR_ARGUMENT, "AWS's files have no profile '%s'", named)
                     : choose_credentials(options, &profile, error);
    if (profile.lacks_memory)
        return fail_memory(error);
    if (status || options->is_anonymous)
        return status;
    if (!options->key != !options->secret)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "an access key needs its secret, and the reverse");
    return DUCT_OK;
}

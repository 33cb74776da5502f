#include "store/services/options.h"

#include "base/arithmetic.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

bool storage_options_have_same_secrets(const struct storage_options *first,
                                       const struct storage_options *second) {
    const char *const pairs[][2] = {{first->key, second->key},
                                    {first->secret, second->secret},
                                    {first->google_token, second->google_token},
                                    {first->aws_token, second->aws_token},
                                    {first->sas_token, second->sas_token},
                                    {first->azure_token, second->azure_token},
                                    {first->headers, second->headers}};
    for (size_t index = 0; index < COUNT_OF(pairs); index++)
        if (strcmp(pairs[index][0] ? pairs[index][0] : "",
                   pairs[index][1] ? pairs[index][1] : "") != 0)
            return false;
    return true;
}

bool storage_options_have_secrets(const struct storage_options *options) {
    return !storage_options_have_same_secrets(options, &(struct storage_options){0});
}

bool storage_options_read_time(const char *text, double *seconds) {
    struct tm parts = {0};
    text = strptime(text, "%Y-%m-%d", &parts);
    text = text && (*text == 'T' || *text == ' ') ? strptime(text + 1, "%H:%M:%S", &parts) : NULL;
    if (text && *text == '.')
        text += strspn(text, ".0123456789");
    if (text && *text && strcmp(text, "UTC") != 0 && !strptime(text, "%z", &parts))
        return false;
    long offset = parts.tm_gmtoff;
    *seconds = (double)(timegm(&parts) - offset);
    return text != NULL;
}

void storage_options_free(struct storage_options *options) {
    for (struct storage_options *replaced; options; options = replaced) {
        replaced = options->replaced;
        arena_free(&options->arena);
        free(options);
    }
}

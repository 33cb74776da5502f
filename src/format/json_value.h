/* One JSON value by json-c, with the same outcome in each of its versions. */
#pragma once

#include <json.h>

/* The caller has refused control characters inside strings. `*stop` is where an error was met. */
enum json_tokener_error json_value_parse(json_tokener *tokener, const char *start, const char *end,
                                         json_object **value, const char **stop);

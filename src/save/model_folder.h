/* A save into a folder must be what that folder loads as afterwards, for us and for its library. */
#pragma once

#include "save/state.h"

/* Gives the destination its name, and any other name that must go. Needs its folder and writer.
 * `source` is a conversion's, or NULL. */
duct_status model_folder_name(struct destination *destination, const struct catalog *source,
                              duct_error *error);

/* By the name of the source's file. NULL for transformers' names, which anything may have. */
const struct library_names *model_folder_library_of(const struct catalog *source);

/* Whether these are an adapter's names. They may be NULL. */
bool model_folder_is_adapter(const struct library_names *names);

/* After the commit of compressed weights: fails if weights that came meanwhile would hide them. */
duct_status model_folder_check_again(const struct destination *destination, duct_error *error);

/* Refuses a save, once it is laid out, that the library would fail on or take for something else.
 * The message names no file. */
duct_status model_folder_check(const struct save *save, duct_error *error);

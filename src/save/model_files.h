/* The configuration and tokenizer files that a conversion carries from one model folder to another.
 */
#pragma once

#include "save/state.h"

/* Whether the source of a conversion is a model folder that may not be its target. */
bool model_files_have_source(const struct save *save);

/* For a conversion into a model folder. Reads the source's files, with the save's dtype in
 * config.json. Refuses the save if the target has a different file of such a name. The message does
 * not name the target. */
duct_status model_files_read(struct save *save, duct_error *error);

/* Whether that file is to be written; or, for a name that ends in a slash, any in that folder. */
bool model_files_has(const struct save *save, const char *name);

/* Writes the files that the target lacks. This comes before the commit of the weights, so that of
 * two models that are converted into one folder, the second fails without harm. */
duct_status model_files_add(const struct save *save, duct_error *error);

/* Writes the others. This follows the commit, so that a failed conversion changes none. */
duct_status model_files_replace(const struct save *save, duct_error *error);

void model_files_free(struct save *save);

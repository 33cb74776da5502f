/* Weights that a conversion between model folders neither converts nor copies. These calls follow
 * model_files_read, and do nothing for any other save. */
#pragma once

#include "save/state.h"

/* Names the source's weights and subfolders that are left out, in the future's warning. */
duct_status other_weights_warn(const struct save *save, duct_error *error);

/* Refuses the save if a library would load weights of the target together with the new ones. The
 * message does not name the target. */
duct_status other_weights_check(const struct save *save, duct_error *error);

/* After the commit: removes the weights that this check let pass because of `overwrite`. */
duct_status other_weights_remove(const struct save *save, duct_error *error);

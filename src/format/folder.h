/* Opening the checkpoint of a model folder. */
#pragma once

#include "format/format.h"

/* Sets `is_found` if the folder has a checkpoint, even a damaged one. */
duct_status folder_open(const char *path, struct catalog *catalog, bool *is_found,
                        duct_error *error);

/* Lets a conversion find the other files of the model. A failure closes the catalog. */
duct_status folder_note_model(const char *folder, struct catalog *catalog, duct_error *error);

#include "api/sized.h"
#include "diagnose/bench.h"
#include "diagnose/doctor.h"

duct_status duct_doctor(const char *path, const duct_doctor_options *options, char **json,
                        duct_error *error) {
    duct_doctor_options ours = DUCT_DOCTOR_OPTIONS_INIT;
    struct site *site = NULL;
    json_object *document = json_object_new_object();
    duct_status status = sized_import(&ours, options, "duct_doctor_options", error);
    if (!status)
        status = site_open(path, ours.timeout_seconds, &site, error);
    if (!status)
        doctor_examine(site, document);
    site_close(site);
    return document_end(document, status, json, error);
}

duct_status duct_bench(const char *folder, const duct_bench_options *options, char **json,
                       duct_error *error) {
    duct_bench_options ours = DUCT_BENCH_OPTIONS_INIT;
    struct site *site = NULL;
    json_object *document = json_object_new_object();
    duct_status status = sized_import(&ours, options, "duct_bench_options", error);
    if (!status)
        status = site_open(folder, ours.timeout_seconds, &site, error);
    if (!status)
        status = bench_run(site, &ours, document, error);
    site_close(site);
    return document_end(document, status, json, error);
}

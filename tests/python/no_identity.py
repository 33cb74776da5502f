"""Keeps the clouds' libraries from the user's identities and from every metadata address."""

import os

_PREFIXES = "AWS_", "AZURE_", "BOTO_", "CLOUDSDK_", "GCE_", "GOOGLE_", "IDENTITY_", "IMDS_", "MSI_"
_PREFIXES += "STORAGE_EMULATOR_", "TENSORDUCT_STORAGE"
VARIABLES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "NO_GCE_CHECK": "true",
    "CLOUDSDK_CONFIG": os.devnull,
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
}


def enforce():
    """For this process and its children. google-auth reads its variables when it is imported."""
    for name in list(os.environ):
        if name.startswith(_PREFIXES):
            del os.environ[name]
    os.environ.update(VARIABLES)
